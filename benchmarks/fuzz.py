"""Coverage-guided fuzzing of our parsers. Needs the `fuzz` extra. What it finds belongs in a test."""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["accfilter"]):
    from testbed.parsers import PARSERS

NAMES = {parser.__name__: parser for parser in PARSERS}
_HANG_SECONDS = 20


def fuzz_one(name, folder, seconds):
    inputs = folder / name
    inputs.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(PARSERS[NAMES[name]]()):
        (inputs / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-timeout={_HANG_SECONDS}", "-max_len=16384"]
    atheris.Setup([name, *options, f"-artifact_prefix={inputs}-", str(inputs)], NAMES[name])
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the inputs that it grows and any that fail")
    parser.add_argument("--seconds", type=int, default=600, help="for each parser")
    parser.add_argument("--jobs", type=int, default=2, help="parsers at a time")
    parser.add_argument("--parsers", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--here", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        fuzz_one(given.here, given.folder, given.seconds)

    def in_its_own_process(name):
        command = [*sys.orig_argv, "--here", name]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
        said = done.stdout.decode(errors="replace")
        print(
            name, said[-2500:] if done.returncode else re.findall("Done .*", said)[-1], flush=True
        )
        return done.returncode

    with ThreadPoolExecutor(given.jobs) as pool:
        sys.exit(1 if any(list(pool.map(in_its_own_process, given.parsers))) else 0)


if __name__ == "__main__":
    main()
