"""Starting the daemon by its unit, where systemd runs and has one."""

import os
import subprocess
from pathlib import Path

from accfilter.common.errors import AccfilterError
from accfilter.common.files import make_folder, write_atomically
from accfilter.config.file import SYSTEM_FILE

_UNIT = "accfilter.service"
_BOOTED = Path("/run/systemd/system")  # See sd_booted(3).
_READ_MAIL = Path("/etc/systemd/system/accfilter-retrain.service.d/accfilter-mailboxes.conf")
_CAPABILITY_SETTINGS = ("CapabilityBoundingSet", "AmbientCapabilities")


def systemctl(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["systemctl", *words], capture_output=True, text=True, check=False)


def cause_of(failure: subprocess.CompletedProcess[str]) -> str:
    return failure.stderr.strip().partition("\n")[0].rstrip(".")


def has_unit_for(config: Path) -> bool:
    return (
        config == SYSTEM_FILE
        and os.geteuid() == 0
        and _BOOTED.is_dir()
        and systemctl("cat", _UNIT).returncode == 0
    )


def let_retrain_read_mail(is_allowed: bool) -> None:
    """Mailboxes belong to many users, and Dovecot makes each new file private."""
    if is_allowed:
        make_folder(_READ_MAIL.parent, 0o755)
        lines = (f"{name}=CAP_DAC_READ_SEARCH\n" for name in _CAPABILITY_SETTINGS)
        write_atomically(_READ_MAIL, f"[Service]\n{''.join(lines)}".encode())
    else:
        _READ_MAIL.unlink(missing_ok=True)
    systemctl("daemon-reload")


def start(restart: bool) -> None:
    """Return once the daemon is ready. It will also start at boot."""
    for verb in ("enable", "restart" if restart else "start"):
        if (done := systemctl(verb, _UNIT)).returncode:
            raise AccfilterError(
                f"cannot start the daemon, so Postfix was not changed: {cause_of(done)}; "
                "see 'journalctl -u accfilter', and then run 'accfilter init --apply'"
            )
