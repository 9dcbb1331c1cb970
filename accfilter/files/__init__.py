"""Looking inside a message's files, which other processes do: the opener, and ClamAV's daemon.

A worker imports `client` and `clamd`, which load no parser. The other modules run only in the opener.
"""

WITH_LINKS, WITHOUT_LINKS = b"L", b"."
"""The byte that the opener is sent with each connection."""
LENGTH_BYTES = 8
"""Each message on a connection follows its length."""
IDLE_SECONDS = 10
"""A child that has had no message for this long ends."""
