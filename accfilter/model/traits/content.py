"""Traits of the body: its form, and with it those of its links, its parts and its text."""

import functools
import itertools
import re

from accfilter.common.patterns import compile_possessive
from accfilter.message.headers import MAX_VALUE_BYTES, decode_words
from accfilter.message.message import Content, Message
from accfilter.message.tags import names
from accfilter.model.features.text import ascii_lower
from accfilter.model.traits import attachments, links, lists, reports, wording
from accfilter.model.traits.base import HAM, SPAM, TRAITS
from accfilter.model.traits.subject import read_subject

_FEW_CHARACTERS = 200
_MOST_HTML = 32 * 1024
_PREVIEW_CHARACTERS = 600
# Templates follow the preview line with blanks, to keep the rest of the text out of the preview.
_BLANKS = "\u00ad\u034f\u200b\u200c\u200d\u200e\u200f\u2060\u2800\ufeff"
_MORE_BLANKS = rf"(?:&#?\w{{2,16}};|[\s{_BLANKS}]){{19,}}+"
# `re` finds a set of characters far faster than a choice, and a single character faster still.
_PREVIEW_BLANKS = compile_possessive(rf"[&{_BLANKS}](?:(?<!&)|#?\w{{2,16}};){_MORE_BLANKS}")
_PREVIEW_ENTITIES = compile_possessive(rf"&#?\w{{2,16}};{_MORE_BLANKS}")
_NOTABLE_TAG = re.compile(
    r"<(?:(area)\s|script(?![^>]{0,100}json)[\s>]|iframe\s|input\s[^>]{0,200}password|form\s)"
)
_URL = re.compile(r"://\S++")
# These are usual in honest mail too, so they do not forfeit what speaks for it.
_MILD = names(
    "links_avoid_author links_are_plain_http images_are_borrowed attachment_is_an_archive "
    "html_is_a_bare_scrap body_is_mostly_image html_has_image_map html_has_form_or_script"
)
_NEVER_IN_A_REPORT = {"attachment_can_run", "attachment_is_a_page", "attachment_has_macros"}


def body_traits(message: Message) -> list[str]:
    """Both the cascade and the genres may ask."""
    return message.lasting(_body_traits)


def _body_traits(message: Message) -> list[str]:
    content, header, fields = message.content, message.header, message.header.fields
    address = header.mailbox(b"from", MAX_VALUE_BYTES).address
    domain = address.rpartition("@")[2]
    author = _owned_domain(domain)
    shown, alternative = shown_and_alternative(content)
    html = ascii_lower(content.html[:_MOST_HTML])
    text, targets = wording.Wording(shown), links.Links(content, shown, html, author)
    is_reply = b"in-reply-to" in fields
    is_discussion = is_reply or b"list-post" in fields

    identity = text.identity_traits(author) if author else []
    found = attachments.part_traits(content.parts)
    is_no_report = not _NEVER_IN_A_REPORT.isdisjoint(found)
    if is_no_report and reports.is_aggregate_report(read_subject(header, ""), fields):
        found.append("attachment_name_is_disguised")
    found += targets.traits("text_names_author" in identity)
    is_identified = bool(identity or "links_to_author" in found) and _is_sound(found)
    # A forger names the domain that it forges, but its links go elsewhere.
    if not is_identified or ("links_avoid_author" in found and not is_discussion):
        found += text.scam_traits(len(targets.offered), address)
    if not is_identified:
        found += _emptiness(content, text, targets)
    if is_discussion:  # People cite other people's sites and addresses.
        excused = ("links_avoid_author", "text_gives_free_mail_contact")
        found = [name for name in found if name not in excused]
    elif not domain and message.envelope.client_ip is None:  # A copy with its author cut out.
        found = [name for name in found if name != "links_avoid_author"]
    if html:
        found += _page_faults(content, html, len(shown))
        if alternative:
            found += _agreement(text, alternative, is_identified)
        elif not is_identified and len(html) < 4000 and "<head" not in html:
            found.append("html_is_a_bare_scrap")

    # A spammer can add any of the rest at no cost, so they count only where nothing is amiss.
    if not _is_sound(found):
        counted = targets.counted_in_header()
        against = (name for name in dict.fromkeys(found) if TRAITS[name].sign == SPAM)
        return [name for name in against if name not in counted]
    if is_reply and ("\n>" in shown or "<blockquote" in html or "divrplyfwdmsg" in html):
        found.append("quotes_a_message")
    if author:
        found += identity
        if is_identified or "links_avoid_author" not in found:
            subject = decode_words(header.line(b"subject"))[:200].lower()
            found += text.notice_traits(subject, is_identified)
            found += _craft(content, html, targets)
        if is_identified and attachments.has_pdf(content.parts):
            found.append("firm_attaches_a_pdf")
    return list(dict.fromkeys(found))


@functools.lru_cache(maxsize=512)
def _owned_domain(domain: str) -> links.Host | None:
    """Return None for a domain that says nothing about its user, since anyone can have it."""
    if "." not in domain or lists.is_free_mail(domain) or lists.is_free_subdomain(domain):
        return None
    return links.host_of(domain)


def _is_sound(found: list[str]) -> bool:
    return all(TRAITS[name].sign == HAM or name in _MILD for name in found)


def shown_and_alternative(content: Content) -> tuple[str, str]:
    """Return the text that a mail client shows, and the plain text that it shows HTML in place of."""
    if not content.html or len(content.texts) == 1:
        return " ".join(content.texts), ""
    pages: list[str] = []
    others: list[str] = []
    for text, media_type in zip(content.texts, content.text_types, strict=True):
        if media_type in ("text/html", "text/plain"):
            (pages if media_type == "text/html" else others).append(text)
    if any(part.media_type == "multipart/alternative" for part in content.parts):
        return " ".join(pages), others[0] if others else ""
    return " ".join(content.texts), ""


def _emptiness(content: Content, text: wording.Wording, targets: links.Links) -> list[str]:
    if len(text.text) > 2 * _FEW_CHARACTERS:
        return []
    size = len(_URL.sub("", text.text))
    has_picture = any(part.media_type.startswith("image/") for part in content.parts)
    if targets.offered and 0 < content.image_count <= 4:
        return ["body_is_mostly_image"]
    if size < _FEW_CHARACTERS // 5 and (has_picture or attachments.has_pdf(content.parts)):
        return ["body_is_only_an_attachment"]
    return ["body_is_only_a_link"] if targets.offered and size < _FEW_CHARACTERS // 3 else []


def _page_faults(content: Content, html: str, shown_characters: int) -> list[str]:
    found = [
        "html_has_image_map" if area else "html_has_form_or_script"
        for area in _NOTABLE_TAG.findall(html)
    ]
    # A template may hide a second copy of some blocks, for screens of another size.
    excess = content.hidden_characters - _PREVIEW_CHARACTERS
    if excess > 0 and "@media" in html:
        excess -= shown_characters
    if excess > 0 and not _has_preview_blanks(content.html, excess):
        found.append("html_hides_filler")
    return found


def _has_preview_blanks(html: str, at_least: int) -> bool:
    start = max(html.find("<body"), 0)  # The styles before it can be very long.
    body = html[start : start + _MOST_HTML]
    has_bare_blank = any(map(body.__contains__, _BLANKS))
    runs = (_PREVIEW_BLANKS if has_bare_blank else _PREVIEW_ENTITIES).finditer(body)
    lengths = (len(run[0]) for run in runs)
    return any(total >= at_least for total in itertools.accumulate(lengths))


def _agreement(page: wording.Wording, alternative: str, is_identified: bool) -> list[str]:
    """Compare the start of the plain text with the page. A short one may only point to the page."""
    start = _URL.sub("", alternative[:2000])[:400].lower().encode("utf-8", "replace")
    words = {word for word in wording.words_of(start) if len(word) > 3}
    if len(words) < 5:
        return []
    share = len(words.intersection(page.words)) / len(words)
    if share >= 0.7:
        return ["alternatives_match"] if is_identified else []
    is_source = "<" in alternative[:2000] or "{" in alternative[:2000]
    return ["alternatives_differ"] if share < 0.2 and len(words) >= 25 and not is_source else []


def _craft(content: Content, html: str, targets: links.Links) -> list[str]:
    if not html:
        return []
    found = (
        ["html_is_a_built_template"]
        if "@media" in html and ("[if " in html or "mso-" in html)
        else []
    )
    if len({link.path for link in targets.offered}) >= 8 and content.image_count >= 4:
        found.append("html_has_many_links_and_images")
    return found
