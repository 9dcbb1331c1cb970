"""The change that `init` makes for Dovecot: showing it, making it and taking it back.

Our settings are in a file of ours, which the last line of dovecot.conf includes.
"""

import contextlib
import grp
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from accfilter.common.errors import AccfilterError
from accfilter.common.files import make_folder, write_atomically
from accfilter.config.settings import Settings
from accfilter.setup import config_edits, plan, postfix_change, systemd
from accfilter.setup import dovecot_delivery as delivery
from accfilter.setup.dovecot_delivery import Mailbox
from accfilter.setup.dovecot_recipes import Doveconf, dovecot_config, scripts
from accfilter.setup.postconf import Postconf, output_of
from accfilter.setup.postfix_change import Files
from accfilter.setup.postfix_files import ADDED

_INCLUDE = f"\n{ADDED}!include_try accfilter/dovecot.conf\n".encode()
_SYSTEM_STATE, _SYSTEM_SPOOL = Path("/var/lib/accfilter"), Path("/var/spool/accfilter")


class Change(NamedTuple):
    dovecot: Doveconf
    files: dict[Path, str]
    spool: Path
    mail_gid: int | None
    """That of virtual users, whose processes may speak for any of them."""
    learning: dict[str, str | list[str]]
    """The settings that our config gains."""
    mailboxes: list[Mailbox]
    """Those that Postfix is to deliver to through Dovecot."""
    users: list[str]


def running_dovecot() -> Doveconf:
    dovecot = Doveconf.read()
    if not dovecot.is_running:
        raise AccfilterError("Dovecot is not running")
    return dovecot


def is_connected(dovecot: Doveconf) -> bool:
    return (dovecot.folder / "dovecot.conf").exists()


def _read_with(dovecot: Doveconf, ending: bytes) -> Doveconf:
    """Return the site's own settings and then `ending`. The trial lies where its includes work."""
    with tempfile.NamedTemporaryFile(dir=dovecot.file.parent, prefix=".accfilter-") as trial:
        trial.write(dovecot.file.read_bytes().replace(_INCLUDE, b"") + ending)
        trial.flush()
        return Doveconf.read("-c", trial.name)._replace(file=dovecot.file)


def settings_file(dovecot: Doveconf, settings: Settings) -> str:
    """Ours repeat some of the site's, and so would hide a later change to those."""
    return dovecot_config(_read_with(dovecot, b""), settings.state_dir.owner())


def planned(settings: Settings, postfix: Postconf) -> Change:
    """Raise AccfilterError if this host has no Dovecot that we can connect."""
    dovecot = running_dovecot()
    if "Pigeonhole" not in dovecot.text:
        raise AccfilterError("Dovecot has no Sieve, which is in the package dovecot-sieve")
    if not os.access(dovecot.file.parent, os.W_OK):
        raise AccfilterError(f"this user cannot write in {dovecot.file.parent}")
    state_dir, learning = settings.state_dir, settings.learning
    plan.make_state_dir(state_dir)  # Its owner is the daemon's user.
    beside = _SYSTEM_SPOOL if state_dir == _SYSTEM_STATE else Path(f"{state_dir}-spool")
    spool = learning.spool or beside
    files = scripts(_read_with(dovecot, b""), spool, settings.flag_header)
    files[dovecot.folder / "dovecot.conf"] = settings_file(dovecot, settings)
    mailboxes = delivery.can_hand_over(delivery.postfix_mailboxes(postfix, dovecot), dovecot)
    users = sorted({*delivery.dovecot_users(dovecot), *(mailbox.name for mailbox in mailboxes)})
    inboxes = {
        user: path for user in users if (path := delivery.folder_path(dovecot, user, "INBOX"))
    }
    added: dict[str, str | list[str]] = {} if learning.spool else {"learning.spool": str(spool)}
    if not {"ham", "spam"} & learning.model_fields_set:
        added |= _mailboxes_to_learn_from(dovecot, inboxes)
    gid = _mail_gid(dovecot, list(inboxes))
    return Change(dovecot, files, spool, gid, added, mailboxes, list(inboxes))


def _mailboxes_to_learn_from(dovecot: Doveconf, inboxes: dict[str, Path]) -> dict[str, list[str]]:
    """Return patterns that also match the users to come. Only Dovecot can read dbox."""
    ham, spam = set(), set()
    for user, inbox in inboxes.items():
        junk = delivery.folder_path(dovecot, user, dovecot.junk)
        name = f"(?<=/)({re.escape(user)}|{re.escape(user.partition('@')[0])})(?=/|$)"
        its_ham, its_spam = (re.sub(name, "*", str(path), count=1) for path in (inbox, junk))
        if "*" in its_ham and "*" in its_spam and inbox.name != "dbox-Mails":
            ham.add(its_ham)
            spam.add(its_spam)
    return {"learning.ham": sorted(ham), "learning.spam": sorted(spam)} if ham else {}


def _mail_gid(dovecot: Doveconf, users: list[str]) -> int | None:
    named = re.findall(r"(?m)(?:^mail_gid = |\bgid ?= ?)([\w.-]+)", dovecot.text)
    for user in [user for user in users if "@" in user][:1]:
        named += dovecot.doveadm("user", "-f", "gid", user)
    for group in named:
        with contextlib.suppress(KeyError):
            return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    return None


def description(change: Change, postfix: Postconf, config: Path) -> str:
    dovecot, files = change.dovecot, Files.read(postfix)
    ours = dovecot.folder / "dovecot.conf"
    parts = [
        f"For Dovecot, a last line in {dovecot.file} includes {ours}:",
        change.files[ours].rstrip(),
        f"Its scripts go into {dovecot.folder}. Each user gets the folder {dovecot.junk}.",
        "\n".join(f"In {config}, {key}: {value}" for key, value in change.learning.items()),
    ]
    if "learning.ham" in change.learning and systemd.has_unit_for(config):
        parts.append("The nightly retrain may read those mailboxes, by CAP_DAC_READ_SEARCH.")
    if delivery.connect(files, postfix, dovecot, change.mailboxes):
        names = ", ".join(mailbox.name for mailbox in change.mailboxes)
        parts.append(f"Postfix delivers through Dovecot, so that Sieve runs, for: {names}")
        parts.append(postfix_change.description(postfix, files))
    return "\n\n".join(filter(None, parts))


def prepare(change: Change, settings: Settings, config: Path) -> None:
    """Do what the daemon must find when it starts: its unit can write only to a spool that exists."""
    if not change.spool.exists():
        make_folder(change.spool)
        daemon = settings.state_dir.stat()
        os.chown(change.spool, daemon.st_uid, change.mail_gid or daemon.st_gid)
        change.spool.chmod(0o1733)  # Each system user's IMAP process runs as that user.
    if change.learning:
        write_atomically(config.resolve(), config_edits.with_marked_lines(config, change.learning))
    if "learning.ham" in change.learning and systemd.has_unit_for(config):
        systemd.let_retrain_read_mail(True)


def apply(change: Change, postfix: Postconf, flag_header: str) -> None:
    """Dovecot's files are put back as they were if it cannot use ours. Postfix is changed last."""
    dovecot = change.dovecot
    with _restored_on_failure([dovecot.file.resolve(), *change.files], dovecot.folder):
        make_folder(dovecot.folder)
        dovecot.folder.chmod(0o755)
        for path, text in change.files.items():
            write_atomically(path, text.encode(), 0o644 if path.suffix else 0o755)
        _read_with(dovecot, _INCLUDE)
        site = dovecot.file.read_bytes().replace(_INCLUDE, b"")
        write_atomically(dovecot.file.resolve(), site + _INCLUDE)
        for name in ("filing.sieve", "learn.sieve"):  # Mail users cannot save what they compile.
            output_of("sievec", "-c", str(dovecot.file), str(dovecot.folder / name))
        for mailbox in {mailbox.is_virtual: mailbox for mailbox in change.mailboxes}.values():
            _try_delivery(dovecot, mailbox, flag_header)
    for user in change.users:
        with contextlib.suppress(AccfilterError):  # Most have it already.
            dovecot.doveadm("mailbox", "create", "-u", user, "-s", dovecot.junk)
    dovecot.doveadm("reload")
    for mailbox in change.mailboxes:
        _make_spool_file(mailbox, postfix)
    files = Files.read(postfix)
    for path, text in delivery.connect(files, postfix, dovecot, change.mailboxes).items():
        write_atomically(path, text.encode())
    files.as_postfix_reads_them()
    files.write(postfix.folder)
    if change.mailboxes:
        postfix_change.reload_postfix()


@contextlib.contextmanager
def _restored_on_failure(paths: list[Path], folder: Path) -> Iterator[None]:
    before = {path: path.read_bytes() if path.exists() else None for path in paths}
    had_folder = folder.exists()
    try:
        yield
    except (AccfilterError, OSError) as error:
        for path, data in before.items():
            if data is None:
                path.unlink(missing_ok=True)
            else:
                write_atomically(path, data)
        if not had_folder:
            shutil.rmtree(folder, ignore_errors=True)
        raise AccfilterError(f"Dovecot was left as it was: {error}") from None


def _try_delivery(dovecot: Doveconf, mailbox: Mailbox, flag_header: str) -> None:
    """Deliver a spam as Postfix will, but to a scratch Maildir."""
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, mailbox.uid, mailbox.gid)
        place = [f"mail_location=maildir:{home}/mail"]
        if dovecot.version >= (2, 4):
            place = ["mail_driver=maildir", f"mail_path={home}/mail", "mail_inbox_path="]
        options = [word for value in (*place, "log_path=/dev/stderr") for word in ("-o", value)]
        done = subprocess.run(
            [dovecot.folder / "accfilter-deliver", *options],
            input=f"{flag_header}: YES\nSubject: A trial by accfilter\n\nHello.\n",
            env={"HOME": home, "USER": mailbox.name},
            user=mailbox.uid,
            group=mailbox.gid,
            extra_groups=[],
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise AccfilterError(f"its LDA cannot deliver as {mailbox.name}: {done.stderr.strip()}")


def _make_spool_file(mailbox: Mailbox, postfix: Postconf) -> None:
    """Postfix makes a user's file in /var/mail with the first message. Dovecot's LDA may not."""
    spool = Path(postfix.main["mail_spool_directory"])
    if mailbox.path.parent == spool:
        with contextlib.suppress(FileExistsError), mailbox.path.open("x") as file:
            os.fchmod(file.fileno(), 0o600)
            os.fchown(file.fileno(), mailbox.uid, spool.stat().st_gid)


def undo(postfix: Postconf, config: Path) -> bool:
    """Return whether there was anything to take back. Postfix must no longer name our tables."""
    for table in delivery.table_paths(postfix):
        table.unlink(missing_ok=True)
    if config.exists() and (data := config_edits.without_marked_lines(config)):
        write_atomically(config.resolve(), data)
    if systemd.has_unit_for(config):
        systemd.let_retrain_read_mail(False)
    try:
        dovecot = Doveconf.read()
    except AccfilterError:  # Without Dovecot, there is nothing that could read our files.
        return False
    if not is_connected(dovecot):
        return False
    write_atomically(dovecot.file.resolve(), dovecot.file.read_bytes().replace(_INCLUDE, b""))
    if dovecot.is_running:
        dovecot.doveadm("reload")
    dovecot.program.unlink(missing_ok=True)
    for name in ("dovecot.conf", "accfilter-*", "filing.s*", "learn.s*"):
        for path in dovecot.folder.glob(name):
            path.unlink()
    with contextlib.suppress(OSError):  # The site may keep files of its own there.
        dovecot.folder.rmdir()
    return True
