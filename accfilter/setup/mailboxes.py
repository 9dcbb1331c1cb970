"""Looking for Maildirs where mail servers usually keep them."""

import glob
import os

PLACES = (
    "~/Maildir",
    "/home/*/Maildir",
    "/var/vmail/*/*",
    "/var/vmail/*/*/Maildir",
    "/var/mail/vhosts/*/*",
    "/srv/vmail/*/*",
    "/srv/vmail/*/*/Maildir",
)


def find_maildirs() -> list[str]:
    paths = (path for place in PLACES for path in sorted(glob.glob(os.path.expanduser(place))))
    readable = (path for path in paths if os.access(os.path.join(path, "cur"), os.R_OK | os.X_OK))
    return list(dict.fromkeys(map(os.path.realpath, readable)))
