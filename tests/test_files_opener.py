import asyncio
import bz2
import gzip
import io
import lzma
import random
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import zlib

import psutil
import pytest
import uvloop

from accfilter.files import client
from accfilter.files.client import Opener, OpenerError
from accfilter.message.file_report import Cause, Report
from accfilter.message.files import FileReader
from accfilter.message.headers import Header, split_message
from testbed import files
from testbed.files import EXE, SCRIPT, mail, zipped

URL = "https://pay.example/invoice?id=1"
INNER = {"Invoice.pdf.exe": EXE}


@pytest.fixture(scope="module")
def opener():
    with Opener(seconds=60) as opener:  # A slow machine must not change an answer.
        yield opener


def opened(opener, message):
    return opener.run_blocking(opener.open(message))


PROGRAMS = {
    "a.zip/Invoice.pdf.exe": lambda: zipped(INNER),
    "a.7z/Invoice.pdf.exe": lambda: files.seven_zipped(INNER),
    "a.7z/Счёт.js": lambda: files.seven_zipped({"Счёт.js": SCRIPT}),
    "a.zip/請求書.js": lambda: zipped({"請求書.js": SCRIPT}),
    "a.rar/Invoice.pdf.exe": lambda: files.rar(INNER),
    "a.tar/Invoice.pdf.exe": lambda: files.tarred(INNER, ""),
    "a.tar.gz/a.tar/Invoice.pdf.exe": lambda: files.tarred(INNER),
    "a.js.gz/a.js": lambda: gzip.compress(SCRIPT),
    "a.bz2/a": lambda: bz2.compress(EXE),
    "a.xz/a": lambda: lzma.compress(EXE),
    "a.iso/Invoice.pdf.exe": lambda: files.iso(INNER),
    "disk.dat": lambda: files.iso({"a.txt": b"text"}),
    "winmail.dat/Invoice.pdf.js": lambda: files.winmail({"a.txt": b"a", "Invoice.pdf.js": SCRIPT}),
    "a.eml/a.zip/a.zip/Invoice.pdf.exe": lambda: mail({"a.zip": files.nested_zip(2, INNER)}),
    "a.msg/a.js": lambda: files.msg("a.js", SCRIPT),
    "a.pdf/Invoice.pdf.exe": lambda: files.pdf(files=INNER),
    "a.jpg/photo.jpg": lambda: zipped({"photo.jpg": EXE}),
    "prefixed.zip/Invoice.pdf.exe": lambda: b"filler" * 500 + zipped(INNER),
    "locked.zip/Invoice.pdf.exe": lambda: files.encrypted_zip(INNER),
    "padded.zip/a.pdf.js": lambda: zipped(files.source_tree({"a.pdf.js": SCRIPT})),
    "a.zip/a\ufffdfdp.exe": lambda: zipped({"a\u202efdp.exe": SCRIPT}),
    "a.docx/o.bin/a.vbs": lambda: files.docx(more={"o.bin": files.ole_package("a.vbs", SCRIPT)}),
    "setup.doc": files.installer,
    "two-faced.zip/a.exe": lambda: zipped({"a.exe": SCRIPT}).replace(b"a.exe", b"a.txt", 1),
    "scripts.zip/a.js": lambda: zipped({"a.js": SCRIPT, "b.bat": SCRIPT}),
    "logo.img": lambda: files.photo((99, 99)).ljust(32768) + files.iso({"a.txt": b"a"})[32768:],
    "a.vhd": lambda: b"text " * 999 + b"conectix".ljust(512, b"\0"),
    "a.url": lambda: b"[InternetShortcut]\nURL=file://host.example/a\n",
}


@pytest.mark.parametrize("path", PROGRAMS)
def test_a_program_is_found(opener, path):
    assert path in opened(opener, mail({path.split("/")[0]: PROGRAMS[path]()})).programs


@pytest.mark.parametrize(
    "message",
    [
        files.forwarded(mail(INNER)),
        files.multipart(files.base64_part(b"Content-Type: message/rfc822", mail(INNER))),
        files.multipart(b"\n" + mail(INNER), subtype=b"digest"),
        b"Subject: a\n\nText\n" + files.uuencoded(b"Invoice.pdf.exe", EXE),
    ],
    ids=["forwarded", "base64", "digest", "uuencoded"],
)
def test_a_program_is_found_however_the_mail_carries_it(opener, message):
    [path] = opened(opener, message).programs
    assert path.endswith("Invoice.pdf.exe")


RISKY = {
    "a.zip/make.bat": (Cause.SCRIPT, lambda: zipped(files.source_tree({"make.bat": SCRIPT}))),
    "site.zip/app.js": (Cause.SCRIPT, lambda: zipped({"index.html": b"<p>", "app.js": SCRIPT})),
    "a.docm": (Cause.MACROS, lambda: files.docx(macros=True)),
    "a.doc": (Cause.MACROS, lambda: files.doc(macros=True)),
    "a.xls": (Cause.MACROS, lambda: files.xls(macro_sheet=True)),
    "a.ppt": (Cause.MACROS, lambda: files.ppt(macros=True)),
    "a.odt": (Cause.MACROS, lambda: files.odt(macros=True)),
    "a.html": (Cause.PAGE_SCRIPT, lambda: files.SCRIPTED_PAGE),
    "wide.html": (Cause.PAGE_SCRIPT, lambda: files.SCRIPTED_PAGE.decode().encode("utf-16")),
    "gif.html": (Cause.PAGE_SCRIPT, lambda: b"GIF89a" + files.SCRIPTED_PAGE),
    "quoted.html": (Cause.PAGE_SCRIPT, lambda: b'<!-- <a b=" --><script>a</script>">'),
    "url.html": (Cause.PAGE_SCRIPT, lambda: b'<a href="j&#97;va\tscript:a">'),
    "a.svg": (Cause.PAGE_SCRIPT, lambda: files.SCRIPTED_SVG),
    "a.zip/a.htm": (Cause.PASSWORD_FORM, lambda: zipped({"a.htm": files.PASSWORD_PAGE})),
    "locked.zip": (Cause.ENCRYPTED, lambda: files.encrypted_zip({"a.txt": b"text"})),
    "locked.xlsx": (Cause.ENCRYPTED, lambda: files.compound_file({"EncryptedPackage": b""})),
    "cut.7z": (Cause.DAMAGED, lambda: files.seven_zipped(INNER)[:60]),
    "zeros.zip": (Cause.PAST_LIMITS, files.zip_bomb),
    "text.zip": (Cause.PAST_LIMITS, lambda: files.zip_bomb(filler=b"a")),
    "zeros.gz": (Cause.PAST_LIMITS, files.gzip_bomb),
    "deep.zip": (Cause.PAST_LIMITS, lambda: files.nested_zip(40, INNER)),
    "huge.png": (Cause.PAST_LIMITS, files.image_bomb),
}


@pytest.mark.parametrize("path", RISKY)
def test_a_risky_file_is_found(opener, path):
    cause, build = RISKY[path]
    report = opened(opener, mail({path.split("/")[0]: build()}))
    assert not report.programs
    assert {risky.cause for risky in report.risky} == {cause}
    assert report.risky[0].path.startswith(path)


HONEST = {
    "a.docx": lambda: files.docx(more={"word/media/a.jpg": files.photo()}),
    "a.odt": files.odt,
    "a.epub": files.epub,
    "a.doc": files.doc,
    "a.xls": files.xls,
    "a.ppt": files.ppt,
    "tool.tar.gz": lambda: files.tarred(files.source_tree()),
    "tool.tar.bz2": lambda: files.tarred(files.source_tree(), "bz2"),
    "a.7z": lambda: files.seven_zipped({"Счёт.pdf": files.pdf(), "empty": b""}),
    "a.rar": lambda: files.rar({"a.txt": b"text"}),
    "photos.zip": lambda: zipped({f"{number}.jpg": files.photo((40, 40)) for number in range(600)}),
    "report.xml.gz": lambda: gzip.compress(b"<feedback/>"),
    "winmail.dat": lambda: files.winmail({"a.pdf": files.pdf()}),
    "amazon.com.eml": lambda: b"Content-Type: text/html\n\n" + files.SCRIPTED_PAGE,
    "long.pdf": lambda: files.pdf(pages=5000),
    "payslip.pdf": lambda: files.pdf(password=b"1234"),
    "logo.img": lambda: files.photo((99, 99)),
    "design.zip": lambda: zipped({"counter.vhd": b"library ieee;\n"}),
    "cut.jpg": lambda: files.photo()[:900],
    "a.svg": lambda: files.PLAIN_SVG,
    "a.html": lambda: (
        b'<p title="on script">password<script type="application/ld+json">{}</script>'
    ),
    "empty.zip": lambda: zipped({}),
    "not.zip": lambda: b"This file was removed.\n",
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_file_raises_nothing(opener, name):
    assert opened(opener, mail({name: HONEST[name]()})) == Report()


LINKED = {
    "link.pdf": lambda: files.pdf(link=URL),
    "text.pdf": lambda: files.pdf(text=f"Pay at {URL} today"),
    "qr.pdf": lambda: files.pdf(qr=URL),
    "owned.pdf": lambda: files.pdf(link=URL, password=b""),
    "clear.png": lambda: files.qr_image(URL, transparent=True),
    **{
        f"a.{kind}": lambda kind=kind: files.qr_image(URL, kind)
        for kind in ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF")
    },
    "qr.docx": lambda: files.docx(more={"word/media/a.png": files.qr_image(URL)}),
    "a.eml": lambda: mail({}, f"Pay at {URL}"),
    "a.url": lambda: b"[InternetShortcut]\r\nURL=%b\r\n" % URL.encode(),
}


@pytest.mark.parametrize("name", LINKED)
def test_a_link_is_found(opener, name):
    assert opened(opener, mail({name: LINKED[name]()})) == Report(links=[URL])


def giant(kind):
    """Its first bytes claim 65,535 by 1,999 pixels."""
    image = bytearray(files.qr_image(URL, kind))
    if kind == "PNG":
        image[16:24] = struct.pack(">II", 65535, 1999)
        image[29:33] = struct.pack(">I", zlib.crc32(image[12:29]))
    elif kind == "GIF":  # The frame's size, and not the screen's.
        struct.pack_into("<HH", image, image.index(b",\0\0\0\0") + 5, 65535, 1999)
    else:
        struct.pack_into(">HH", image, image.index(b"\xff\xc0") + 5, 1999, 65535)
    return bytes(image)


def can_hide_only_links(message):
    block, body = split_message(message)
    reader = FileReader(Header(block))
    reader.feed(body)
    return reader.finish().can_hide_only_links


@pytest.mark.parametrize("kind", ["PNG", "GIF", "JPEG"])
def test_where_no_link_is_wanted_the_same_is_risky(opener, kind):
    assert can_hide_only_links(mail({"a.img1": files.qr_image(URL, kind)}))
    assert not can_hide_only_links(mail({"a.zip": files.qr_image(URL, kind)}))
    message = mail({"big": giant(kind)})
    assert not can_hide_only_links(message)
    report = opener.run_blocking(opener.open(message, wants_links=False))
    assert report == Report(risky=[("big", Cause.PAST_LIMITS)])


async def test_images_are_read_only_for_a_link_and_only_once():
    logo, code = files.photo((200, 100)), files.qr_image(URL)

    async def links(attachments, text, wants_links=True):
        opener.close()
        report = await opener.open_images(io.BytesIO(mail(attachments, text)), wants_links)
        return report.links, opener.process is not None

    with Opener(seconds=60) as opener:
        assert await links({"b.png": code}, "One", wants_links=False) == ([], False)
        assert await links({"a.jpg": logo}, "Two") == ([], True)
        assert await links({"b.jpg": logo}, "Three") == ([], False)
        for text in ("Four", "Five"):
            assert await links({"a.jpg": logo, "b.png": code}, text) == ([URL], True)


def test_a_parser_that_never_ends_is_stopped(opener):
    report = opened(opener, mail({"slow.html": b'<a b="' * 500_000}))
    assert report == Report(risky=[("slow.html", Cause.CRASHED)])


def test_attached_mail_may_link_to_any_host(opener):
    urls = ["https://www.shop.example/", "https://www.bücher.example/"]
    assert opened(opener, files.forwarded(mail({}, " ".join(urls)))) == Report(links=urls)


def test_damaged_files_always_get_an_answer(opener):
    chance = random.Random(1)
    for path, build in PROGRAMS.items():
        data = bytearray(build())
        for _ in range(4):
            data[chance.randrange(min(8, len(data) - 1), len(data))] = chance.randrange(256)
        message = mail({path.split("/")[0]: bytes(data), "b.zip": zipped(INNER)})
        assert "b.zip/Invoice.pdf.exe" in opened(opener, message).programs


@pytest.fixture
def patient(monkeypatch):
    """An opener whose children are not retired for their age, however slow the machine is."""
    monkeypatch.setattr(client, "_REUSE_SECONDS", 60)
    monkeypatch.setattr(client, "_MOST_BUSY_SECONDS", 60)
    with Opener(seconds=60) as opener:
        yield opener


def children_of(opener):
    return psutil.Process(opener.process.pid).children()


async def test_a_child_goes_on_only_until_it_finds_something(patient):
    assert await patient.open(mail({"a.pdf": files.pdf(link=URL)})) == Report(links=[URL])
    [child] = children_of(patient)
    assert await patient.open(mail({"a.docx": files.docx()})) == Report()
    assert children_of(patient) == [child]
    assert (await patient.open(mail({"a.zip": zipped(INNER)}))).programs
    assert not psutil.wait_procs([child], 5)[1]


@pytest.mark.parametrize("limit", ["_REUSE_SECONDS", "_MOST_BUSY_SECONDS"])
async def test_a_child_is_not_kept_for_long(limit, patient, monkeypatch):
    await patient.open(mail({}))
    [child] = children_of(patient)
    monkeypatch.setattr(client, limit, 0)
    await patient.open(mail({}))
    assert not psutil.wait_procs([child], 5)[1]


@pytest.mark.parametrize("is_idle", [True, False])
async def test_a_used_childs_death_is_not_blamed_on_the_message(is_idle, patient):
    await patient.open(mail({}))
    [child] = children_of(patient)
    if is_idle:
        child.kill()
    slow = asyncio.create_task(patient.open(mail({"slow.html": b'<a b="' * 4000})))
    if not is_idle:
        began = sum(child.cpu_times()[:2])
        while not slow.done() and sum(child.cpu_times()[:2]) < began + 0.03:
            await asyncio.sleep(0.001)
        child.kill()
    assert await slow == Report()


async def busy_child(opener, seconds=0.2):
    """Wait until a child is well into a bomb."""
    while True:
        await asyncio.sleep(0.01)
        for child in psutil.Process(opener.process.pid).children():
            if sum(child.cpu_times()[:2]) > seconds:
                return child


def bomb():
    return mail({"bomb.pdf": files.pdf_bomb(60), "b.zip": zipped(INNER)})


def test_other_mail_passes_a_bomb_which_hides_nothing(opener):
    opener.close()  # A child that earlier tests have used would look busy at once.

    async def both():
        slow = asyncio.create_task(opener.open(bomb()))
        child = await busy_child(opener)
        child.suspend()
        with tempfile.TemporaryFile() as spool:
            spool.write(mail({"a.pdf": files.pdf(link=URL)}))
            assert await opener.open(spool) == Report(links=[URL])
        child.resume()
        return await slow

    assert uvloop.run(both()) == Report(["b.zip/Invoice.pdf.exe"], [("bomb.pdf", Cause.CRASHED)])


@pytest.mark.parametrize("fate", [signal.SIGSEGV, signal.SIGSTOP])
async def test_a_parser_that_crashes_or_hangs_costs_a_risky_file(fate):
    with Opener(seconds=3) as opener:
        slow = asyncio.create_task(opener.open(bomb()))
        (await busy_child(opener)).send_signal(fate)
        assert [risky.cause for risky in (await slow).risky] == [Cause.CRASHED]
        assert await opener.open(mail({})) == Report()


async def test_a_busy_host_is_not_blamed_on_the_message():
    with Opener(seconds=0.02) as opener, pytest.raises(OpenerError, match="too busy"):
        await opener.open(bomb())


def test_a_stalled_worker_does_not_take_a_child_that_has_finished_for_stuck():
    async def stalled():
        task = asyncio.create_task(opener.open(mail({"slow.html": b'<a b="' * 3000})))
        child = await busy_child(opener, 0.02)
        while child.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        time.sleep(1)
        return await task

    with Opener(seconds=1) as opener:
        assert uvloop.run(stalled()) == Report()


async def test_cancelling_ends_the_child(opener):
    opener.close()
    slow = asyncio.create_task(opener.open(bomb()))
    child = await busy_child(opener)
    child.suspend()
    slow.cancel()
    await asyncio.wait([slow])
    assert not psutil.wait_procs([child], 20)[1]


@pytest.mark.parametrize("command", [["/no/such/program"], [sys.executable, "-c", "pass"]])
async def test_an_opener_that_cannot_start_is_our_failure(command):
    with Opener(command=command) as opener, pytest.raises(OpenerError):
        await opener.open(mail(INNER))


async def test_it_starts_at_first_need_bounds_the_queue_and_starts_again():
    with Opener(most_running=1, most_waiting=1) as opener:
        assert opener.process is None
        asked = (opener.open(mail({})) for _ in range(3))
        first, second, third = await asyncio.gather(*asked, return_exceptions=True)
        assert first == second == Report()
        assert "too many" in str(third)
        opener.process.kill()
        opener.process.wait()
        assert opened(opener, mail(INNER)).programs == ["Invoice.pdf.exe"]


LOCKED_IN = """
import os, resource, socket, sys
from accfilter.files.opener import lock_in
connection = socket.socket(fileno=int(sys.argv[1]))
lock_in(connection)
for name, attempt in {
    "socket": socket.socket,
    "file": lambda: open(os.devnull),
    "fork": os.fork,
    "limit": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (9, 9)),
    "memory": lambda: bytearray(512 << 20),
}.items():
    try:
        attempt()
    except (OSError, ValueError, MemoryError):
        connection.sendall(name.encode() + b" ")
"""


def test_a_child_can_get_no_socket_file_process_or_more_memory():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-c", LOCKED_IN, str(theirs.fileno())]
        subprocess.run(command, pass_fds=[theirs.fileno()], check=False)
        theirs.close()
        assert ours.recv(100) == b"socket file fork limit memory "
