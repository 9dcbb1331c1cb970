"""Running a command where loopback is the only network, so that nothing can reach another host."""

import os
import subprocess
import sys

from testbed.processes import program

_INSIDE = "TESTBED_NAMESPACE"


def enter():
    """Start this very command again in a new network namespace. Takes root."""
    if os.environ.get(_INSIDE):
        subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
        return
    if os.geteuid() != 0:
        sys.exit("This needs root, to make a network namespace and to start servers.")
    os.execve(
        program("unshare"), ["unshare", "--net", *sys.orig_argv], {**os.environ, _INSIDE: "1"}
    )


def own_every_address():
    """Let a client connect from any IPv4 address."""
    assert os.environ.get(_INSIDE)
    subprocess.run([program("ip"), "route", "add", "local", "0.0.0.0/0", "dev", "lo"], check=True)
