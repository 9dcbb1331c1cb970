"""The length of Postfix's incoming and active queues. A reading that fails is unknown, not 0."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from accfilter.errors import AccfilterError

POSTQUEUE = "postqueue"
_QUEUES = ("incoming", "active")
_DEADLINE_SECONDS = 20


def queue_length(source: str) -> int:
    """Read a queue directory, or run `postqueue`. This blocks, and raises AccfilterError."""
    return _listed() if source == POSTQUEUE else _counted(Path(source))


def _counted(directory: Path) -> int:
    def fail(error: OSError) -> None:
        is_forbidden = isinstance(error, PermissionError)
        fix = (
            "only the postfix user may; set load.postfix_queue to 'postqueue' instead"
            if is_forbidden
            else "set load.postfix_queue to what 'postconf -h queue_directory' prints"
        )
        # A hashed subdirectory may vanish as we walk.
        if is_forbidden or Path(error.filename).parent == directory:
            raise AccfilterError(f"cannot read {error.filename}: {error.strerror}; {fix}")

    walks = (os.walk(directory / queue, onerror=fail) for queue in _QUEUES)
    return sum(len(files) for walk in walks for _, _, files in walk)


def postfix_command(name: str) -> str:
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin") or name


def _listed() -> int:
    try:
        listing = subprocess.run(
            [postfix_command(POSTQUEUE), "-j"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DEADLINE_SECONDS,
            check=True,
        )
        return sum(
            json.loads(line)["queue_name"] in _QUEUES for line in listing.stdout.splitlines()
        )
    except (OSError, subprocess.SubprocessError, ValueError, KeyError) as error:
        cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or error
        raise AccfilterError(
            f"'postqueue -j' failed: {cause}; Postfix must be running, and under NoNewPrivileges "
            "accfilter's user must be in the group postdrop"
        ) from None
