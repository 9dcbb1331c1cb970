"""The other end of a transaction, as far as a protocol knows it."""

from typing import NamedTuple


class Client(NamedTuple):
    address: str | None
    """In canonical form."""
    name: str | None = None
    """Its verified name, in the MTA's words, or None if we are not told."""
    may_log_in: bool = False
    is_local: bool = False
    """The `sendmail` command on this host."""
    is_queued: bool = False
    """The sender already has its 250."""
    is_answered_late: bool = False
    """No answer of ours goes out before RCPT, so nothing is gained by refusing sooner."""
    shows_content: bool = True
