"""The long fault run: 20,000 messages by milter, and as many by proxy."""

import argparse
import sys

from accfilter.demo.show import train_on_made_up_mail
from benchmarks import common
from testbed import namespace
from testbed.faults import FaultRun
from testbed.processes import open_folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=20_000)
    parser.add_argument(
        "--routes", nargs="+", choices=["milter", "proxy"], default=["milter", "proxy"]
    )
    given = parser.parse_args()
    namespace.enter()
    harm = 0
    with open_folder() as folder:
        model = train_on_made_up_mail(folder)
        for route in given.routes:
            run = FaultRun(route, model)
            figures = run.run(given.messages)
            common.table(route, ("", "count"), [*figures.items(), *sorted(run.faults.items())])
            harm += figures["lost"] + figures["damaged"] + figures["5xx"]
    sys.exit(1 if harm else 0)


if __name__ == "__main__":
    main()
