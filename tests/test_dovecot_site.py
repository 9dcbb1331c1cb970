"""`init --apply` and `retract` with a real Dovecot, behind a Postfix that wrote to mailboxes itself."""

import grp
import os
import re
import subprocess

import pytest

from accfilter.common.errors import AccfilterError
from accfilter.config.file import read_tree
from accfilter.config.loading import load_settings
from accfilter.setup import config_edits, dovecot_change, dovecot_recipes
from accfilter.setup.dovecot_recipes import Doveconf
from accfilter.setup.filing_checks import check_filing
from accfilter.state.store import correction_spool, open_store
from testbed.office import ANN, BOB, CAT, OWNER
from testbed.processes import wait_until

GTUBE = "XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X"
PHISH = (
    "Your mailbox password expires this evening, and the messages that wait for you will be lost. "
    "Open the staff portal and confirm your details to keep the same password for another year."
)
PASS = {"name": "pass", "when": {"not": {"subject": "*gtube*"}}, "add": -20}


def test_from_init_to_undo(office, serve, monkeypatch):
    before, site = office.files(), office.site
    site.init("--mode", "tag")
    assert "does not run" in str(list(check_filing(load_settings(site.config))))
    assert f"for {ANN}, {BOB}, since" in str(list(check_filing(load_settings(site.config))))
    site.config.unlink()
    (site.state_dir / "site.model").unlink()
    office.spool.mkdir()
    office.spool.chmod(0o1733)
    os.chown(office.spool, 0, OWNER.pw_gid)
    daemon = site.connect(serve, "--mode", "tag", learning={"spool": office.spool}, rules=[PASS])
    settings, connected = load_settings(site.config), office.files()
    assert settings.learning.spam == (f"{office.here}/vmail/*/Maildir/.Spam",)
    assert [finding.level for finding in check_filing(settings)] == ["ok"]
    site.init("--apply")
    assert office.files() == connected

    office.send([ANN, "both@example.org", CAT], "gtube", GTUBE, "X-Mine: 1\n")
    assert office.where("gtube") == ["ann/Spam", "bob/Spam", "cat/INBOX"]
    office.send(["ann+x@example.org"], "mine", fields="X-Mine: 1\n")
    office.send([BOB], "site")
    assert office.where("mine") + office.where("site") == ["ann/Mine", "bob/Site"]
    assert "cat@example.org, since" in str(list(check_filing(settings)))

    _retracts(office, daemon, settings)

    site.init("--undo")
    assert office.files() == before
    assert not (office.here / "accfilter").exists()
    assert not load_settings(site.config).learning.ham


def _retracts(office, daemon, settings):
    def retract(subject, *flags):
        verdict_id = office.id_of(subject) if " " not in subject else subject.strip()
        return daemon.run("retract", verdict_id, *flags)

    def labels():
        with open_store(settings) as store:
            return [(row.label, row.user) for row in store.labels.rows()]

    def spam_examples():
        daemon.run("retrain")
        with open_store(settings) as store:
            return len(store.examples.having("label", "spam"))

    same_id = 'Message-ID: <" OR ALL @b.test>\n'
    office.send([ANN, BOB], "real", fields=same_id)
    forged = f"{same_id}X-Accfilter: id={office.id_of('real')}\n"
    office.send(["all@example.org", BOB], "phish", PHISH, forged)
    office.send([BOB], "again", f"Dear Bob. {PHISH}", sender="help@c.test", client="203.0.113.9")
    office.send([BOB], "warning", PHISH, same_id, client="127.0.0.1", sender=ANN)
    wait_until(lambda: "warning" in daemon.run("history").stdout)
    assert "Would move 2 to Junk" in retract("phish", "--dry-run").stdout
    assert office.where("phish") == ["ann/INBOX", "bob/INBOX"]
    assert "Moved 3 to Junk" in retract("phish", "--campaign").stdout
    assert office.where("phish") + office.where("again") == ["ann/Spam", "bob/Spam", "bob/Spam"]
    assert office.where("real") + office.where("warning") == ["ann/INBOX", *["bob/INBOX"] * 2]
    assert "Moved 0 to Junk" in retract("phish", "--campaign").stdout

    [ours] = (line for line in daemon.run("history").stdout.splitlines() if "warning" in line)
    ours = f" {re.search('[0-9a-f]{18}', ours)[0]}"
    assert "Moved 1 to Junk" in retract(ours).stdout
    assert office.where("warning") == ["bob/Spam"]
    assert (labels(), spam_examples()) == ([], 0)

    office.move(ANN, "Spam", "INBOX", "phish")
    wait_until(lambda: labels() == [("ham", ANN)], what=office.dovecot.log)
    assert "taken it out of Junk" in retract("phish").stdout
    assert "Moved 2 back" in retract("phish", "--undo").stdout
    assert "Moved 0 back" in retract("phish", "--undo").stdout
    assert office.where("phish") + office.where("again") == ["ann/INBOX", *["bob/INBOX"] * 2]
    office.move(BOB, "INBOX", "Spam", "again")
    assert spam_examples() == 1


@pytest.mark.parametrize("text", ["mode: tag\n", "{mode: tag}\n"])
def test_undoing_leaves_a_value_that_the_postmaster_has_set_since(text, tmp_path):
    (config := tmp_path / "c.yaml").write_text(text)
    ours = {"learning.spool": "/var/spool/ours", "learning.ham": ["/var/ours"]}
    config.write_bytes(config_edits.with_marked_lines(config, ours))
    config.write_bytes(config_edits.with_values(config, {"learning.ham": ["/var/theirs"]}))
    left = read_tree(config_edits.without_marked_lines(config), "c.yaml")
    assert left == {"mode": "tag", "learning": {"ham": ["/var/theirs"]}}


@pytest.mark.parametrize(
    ("name", "shell"),
    [("filing.sieve", "sh"), ("accfilter-deliver", "sh"), ("accfilter-deliver", "missing")],
)
def test_what_dovecot_cannot_use_is_not_kept(name, shell, office, monkeypatch):
    shipped = dovecot_recipes._shipped
    monkeypatch.setattr(
        dovecot_recipes,
        "_shipped",
        lambda n: f"#!/bin/{shell}\nexit 75" if n == name else shipped(n),
    )
    before = office.files()[-1]
    with pytest.raises(AccfilterError, match="Dovecot was left as it was"):
        office.site.init("--apply")
    assert office.files()[-1] == before
    assert not dovecot_change.is_connected(Doveconf.read())
    assert b"transport_maps" not in office.files()[0]


def test_a_system_user_speaks_only_for_themselves(need, office):
    hook = office.here / "hook"
    hook.write_text(
        dovecot_recipes.scripts(Doveconf.read(), office.spool, "X")[Doveconf.read().program]
    )
    office.spool.mkdir()
    office.spool.chmod(0o1733)
    claimed = 'a"b\\c'
    for group in (grp.getgrnam("root").gr_gid, OWNER.pw_gid):
        command = ["sh", hook, "--spam", f"--user={claimed}"]
        subprocess.run(command, input=b"To: a\n", user=OWNER.pw_uid, group=group, check=True)
    (office.spool / "0-unfinished.learn").touch(0o600)
    found = [correction_spool.read(path) for path in correction_spool.finished(office.spool)]
    assert sorted(found) == [("spam", claimed, b"To: a\n"), ("spam", "nobody", b"To: a\n")]
