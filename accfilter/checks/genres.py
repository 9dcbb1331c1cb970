"""What a letter adds for reading like a known kind of scam.

No refusal's threshold was calibrated with it, so it counts only towards a tag.
"""

from collections.abc import Iterator

from accfilter.checks.findings import Finding, Points
from accfilter.checks.site import Recipient, Site
from accfilter.checks.trust import is_trusted
from accfilter.message.message import Message
from accfilter.model.genres import shipped_detectors

_detect = shipped_detectors().detect


def check(message: Message, site: Site, recipient: Recipient) -> Iterator[Finding]:
    if (found := message.lasting(_detect)) is None:
        return
    # There is one score for all. A recipient who alone knows the sender is served by the memory.
    recipients = list(map(site.recipient, message.recipients)) or [site.anyone]
    if not all(is_trusted(message, site, each) for each in recipients):
        genre, log_odds = found
        yield Points(f"genre:{genre.name}", genre.sentence, log_odds=log_odds)
