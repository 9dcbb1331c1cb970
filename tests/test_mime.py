"""Decoding mail as it really comes."""

import base64
import email.message
import email.policy
import json
import random
import re

import pytest
import webencodings
from hypothesis import given
from hypothesis import strategies as st

from accfilter.message.decoding import decode_base64, decode_text, with_lf
from accfilter.message.fields import has_lone_lf
from accfilter.message.file_parts import FileScanner
from accfilter.message.headers import Header, decode_words, split_message
from accfilter.message.message import BODY, HEADERS, Message
from accfilter.message.mime import BodySample
from accfilter.model.feature_sets import newest_feature_set
from tests.samples import stored


def scan_body(header_block, body):
    scanner = BodySample(Header(header_block))
    scanner.feed(body)
    return scanner.finish()


def text_of(message):
    mail = stored(message)
    parts = scan_body(mail.header_block, mail.body).text_parts
    return " ".join(" ".join(text for part in parts for text in part.texts()).split())


def features_of(message, stage):
    mail = stored(message)
    parsed = Message(mail.envelope, mail.header_block)
    parsed.feed(mail.body)
    return newest_feature_set().stages[stage].extract(parsed)


@pytest.mark.parametrize(
    ("label", "content", "expected"),
    [
        ("koi8-r", "привет".encode("koi8-r"), "привет"),
        ("iso-8859-1", "“price” €".encode("cp1252"), "“price” €"),
        ("us-ascii", "größe".encode(), "größe"),
        ("ANSI_X3.4-1968", "größe".encode(), "größe"),
        ("x-no-such", "größe".encode(), "größe"),
        ("x-no-such", "größe".encode("utf-16"), "größe"),
        ("x-no-such", b"gr\xf6\xdfe\x81", "größe\x81"),
        ("us-ascii", "größe €".encode("cp1252"), "größe €"),
        ("utf-8", "größe".encode("latin-1"), "gr\ufffd\ufffde"),
        ("x-cp1251", "привет".encode("cp1251"), "привет"),
        ("x-mac-roman", "größe".encode("mac-roman"), "größe"),
        ("ks_c_5601-1987", "똠방".encode("cp949"), "똠방"),
        ("iso-2022-kr", "안녕".encode("iso2022_kr"), "안녕"),
        ("iso-2022-jp", "ｾｰﾙ".encode("iso2022_jp_ext"), "ｾｰﾙ"),
        ("iso-2022-cn", b"not hidden", "not hidden"),
        ("utf-7", b"gr+APYA3w-e +2AA-", "größe ?"),
        ("x-no-such", "größe".encode("cp1252"), "größe"),
        ("gb2312", "免费發票".encode("gbk"), "免费發票"),
        ("iso-2022-jp", "こんにちは".encode("iso-2022-jp"), "こんにちは"),
        ("utf-16", "größe".encode("utf-16"), "größe"),
        ("zlib", b"plain", "plain"),
    ],
)
def test_charsets_right_wrong_and_unknown(label, content, expected):
    header = f"Content-Type: text/plain; charset={label}\nContent-Transfer-Encoding: base64\n\n"
    assert text_of(header.encode() + base64.encodebytes(content)) == expected


def test_no_label_makes_decoding_fail():
    awkward = bytes(range(256)) + b"\x1b.J\x1bN!\x1b$)C\x0e~{+2AA-\x1b$"
    for label in [*webencodings.LABELS, "utf-7", "iso-2022-jp-2", "idna", "\0", "é"]:
        assert decode_text(awkward, label).encode()


@pytest.mark.parametrize(
    "encoded", [b"aGVsbG8gdGhlcmU", b"aGVs*bG8g\ndGhl!cmU=", b"aGVsbG8=IHRoZXJl"]
)
def test_broken_base64(encoded):
    assert text_of(b"Content-Transfer-Encoding: base64\n\n" + encoded) == "hello there"


def test_line_ends_and_base64_of_any_shape():
    dice = random.Random(0)
    for _ in range(20_000):
        data = bytes(dice.choices(b"\r\r\n\n=QUJz !", k=dice.randrange(12)))
        assert with_lf(data) == re.sub(rb"\r\r?\n|\r", b"\n", data)
        assert has_lone_lf(data) == bool(re.search(rb"(?<!\r)\n", data))
        runs = re.sub(rb"[^\w=]", b"", data).split(b"=")
        assert decode_base64(data) == b"".join(
            base64.b64decode(run + b"AAA"[: -len(run) % 4])[: len(run) * 3 // 4] for run in runs
        )


def test_encoded_words():
    assert (
        decode_words(b"=?utf-8?B?0L/RgNA=?= =?utf-8?B?uA==?= =?latin1?q?_caf=E9?= ok")
        == "при café ok"
    )


def test_disguises_are_seen_through_and_noted():
    features = features_of(
        "Content-Type: text/plain; charset=utf-8\n\nfr\u200bee mоney 𝐧𝐨𝐰".encode(), BODY
    )
    assert features.text.split() == ["free", "money", "now"]
    assert sum("text " in token[:5] for token in features.tokens) == 3


def test_links_attachments_and_display_names():
    message = (
        b'From: "bank.example.com" <a@evil.test>\nContent-Type: multipart/mixed; boundary=b\n\n'
        b'--b\nContent-Type: text/html\n\n<a href="https://bank.example@x.y.example.co.uk/">go</a>\n'
        b"--b\nContent-Type: application/zip; name*=utf-8''%C3%BC.ZIP\n\n--b--\n"
    )
    assert {"link to example.co.uk", "attachment .zip"} <= set(features_of(message, BODY).tokens)
    assert "domain in display name and From unrelated" in features_of(message, HEADERS).tokens


_MULTIPART = b"Content-Type: multipart/mixed; boundary=b\n\n"


@pytest.mark.parametrize(
    "padded",
    [
        b"\n" + b" \n" * 300_000 + b"the offer",
        b"\n" + b"harmless words " * 40_000 + b"the offer",
        b"Content-Type: text/html\n\n<!--" + b"x" * 300_000 + b"-->the offer",
        b"Content-Type: text/html\n\n" + b"<div>" * 20_000 + b"the offer",
        _MULTIPART + b"--b\n\nfiller\n" * 10_000 + b"--b\n\nthe offer\n--b--\n",
        _MULTIPART + b"--b\nContent-Type: image/png\n\n" + b"A" * 500_000 + b"\n--b\n\nthe offer",
        b"".join(
            b"Content-Type: multipart/mixed; boundary=%d\n\n--%d\n" % (n, n) for n in range(1000)
        )
        + b"\nthe offer",
        b"X-Padding: x\n" * 40_000 + b"\nthe offer",
    ],
    ids=["blanks", "words", "comment", "tags", "parts", "attachment", "nesting", "fields"],
)
def test_padding_at_the_start_does_not_hide_the_text(padded):
    assert "the offer" in features_of(b"From: a@b.example\n" + padded, BODY).text


_PIECES = [b"--b", b"--b--", b"\n", b"\r\n", b"\r", b"text", b">From x", b"Content-Type: text/html"]
_PIECES += [b"-", b"\n--b\nContent-Type: a/b\n\n"]


@given(st.lists(st.sampled_from(_PIECES), max_size=40).map(b"".join), st.integers(1, 7))
def test_a_body_reads_the_same_however_it_is_cut(body, size):
    block = b"\n" + _MULTIPART.strip()
    scanner = BodySample(Header(block))
    for start in range(0, len(body), size):
        scanner.feed(body[start : start + size])
    assert scanner.finish() == scan_body(block, body)


def _written_by_the_library(dice, depth=0):
    message = email.message.EmailMessage()
    text = "".join(dice.choices(["größe ", "-", "\n", "\n--", "\n-- \n", "=", "x" * 90], k=30))
    encoding = dice.choice(["8bit", "base64", "quoted-printable"])
    message.set_content(f"start {text} end", dice.choice(["plain", "html"]), cte=encoding)
    for number in range(dice.randrange(3)):
        data = dice.randbytes(dice.randrange(9000))
        message.add_attachment(data, "application", "octet-stream", filename=f"größe {number}.bin")
    if message.is_multipart() and depth < 3:
        message.attach(_written_by_the_library(dice, depth + 1))
    if message.is_multipart():
        message.set_boundary(f"=_{depth}-{dice.getrandbits(40)}")
    return message


@pytest.mark.parametrize("seed", range(40))
def test_fields_parts_and_files_agree_with_the_standard_library(seed):
    dice = random.Random(seed)
    raw = _written_by_the_library(dice).as_bytes()
    parsed = email.message_from_bytes(raw, policy=email.policy.default)
    block, body = split_message(raw)
    header, body = Header(block), body.replace(b"\n", dice.choice([b"\n", b"\r\n"]))
    assert [(name.decode(), value.decode().split()) for name, value in header.fields.items()] == [
        (name.lower(), value.split()) for name, value in parsed.raw_items()
    ]
    sample, files, size = BodySample(header), FileScanner(header, True), dice.choice([5, 77, 9999])
    for start in range(0, len(body), size):
        sample.feed(body[start : start + size])
        files.feed(body[start : start + size])
    found, parts = sample.finish(), list(parsed.walk())
    assert [(part.media_type, part.filename) for part in found.parts] == [
        (part.get_content_type(), part.get_filename("")) for part in parts
    ]
    assert [part.texts()[0].strip() for part in found.text_parts] == [
        part.get_content().strip() for part in parts if part.get_content_maintype() == "text"
    ]
    assert [(file.name, file.data) for file in files.files() if file.names] == [
        (part.get_filename(), part.get_content()) for part in parts if part.get_filename()
    ]


def expected_texts(parsed):
    for part in parsed["parts"]:
        body = part["body"] if isinstance(part["body"], dict) else {}
        if not part["is_encoding_problem"] and (text := body.get("Text") or body.get("Html")):
            yield " ".join(text.split())


def test_decoded_text_agrees_with_the_samples(corpus):
    samples = sorted((corpus("formats") / "stalwart").glob("*/*.eml"))
    assert len(samples) == 30
    for path in samples:
        parsed = json.loads(path.with_suffix(".json").read_text())
        found = text_of(path.read_bytes())
        for text in expected_texts(parsed):
            assert text in found, path
        for field in parsed["parts"][0]["headers"]:
            if field["name"] == "subject" and isinstance(field["value"], dict):
                subject = Header(stored(path.read_bytes()).header_block).subject
                assert subject.split() == field["value"]["Text"].split(), path
