"""HTML mail reads as a browser shows it."""

import base64
import random
from collections import Counter

import pytest
from selectolax.lexbor import LexborHTMLParser

from accfilter.message.markup import MAX_CHARACTERS, MAX_STEPS, read_page
from accfilter.message.message import Message
from accfilter.message.mime import EXTRA_HTML_BYTES
from accfilter.message.tags import names
from accfilter.model.features.body import body_features
from tests.samples import stored


def seen(page):
    return " ".join(read_page(page).text.split())


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<style>p{}</style><!-- x --><p>fr<b></b>ee&nbsp;caf&eacute;</p>now", "free café now"),
        ("a<BR>b</Td> <tr><I>c</I>d<TABLE x>e<pre>f<center>g", "a b cd e f g"),
        ("a<!-- <p> - -- b -->c<!---->d<!-->e<!--->f<!-- x --!>g<!--!>h", "acdefg"),
        ("a<!x>b<?x>c</ x>d</>e<![CDATA[x]]>f</", "abcdef</"),
        ("<STYLE>a</b></stylex></STYLE x='>'>b<title>c<body>d", "b"),
        ("<style-x>a<script:x>b<titles>c<p-x>d", "abcd"),
        ("<script><!--<script></script>x</script>a<script><!--</script>b", "ab"),
        ("<textarea><!--&lt;</textarea>a<xmp><b>&lt;</xmp><plaintext></x>", "<!--<a <b>&lt; </x>"),
        ("<iframe><!--</iframe>a<noembed>x</noembed><noscript>b</noscript>", "ab"),
        ("<svg><style/><title>x</title></svg>a", "a"),
        ("<<b></b>a b <<a href=x>c@d</a>> <<<!-- -->e", "<a b <c@d> <<e"),
        ("<p title='<b'>a<div <style>c", "a c"),
        ("""<img alt="><!--">a<i x = '>'>b<i ">c<i x=y">d<i =">e<i x=y=">f""", "abcdef"),
        ("1 < 2, 3 > 2<a href='never> closed", "1 < 2, 3 > 2"),
        ("&am<b>p; &#x41&#66;&ampc &notit; d\0e &#" + "0" * 5000 + "70;", "&amp; AB&c ¬it; de F"),
    ],
    ids=range(15),
)
def test_markup_ends_where_html5_ends_it(page, expected):
    assert seen(page) == expected
    assert seen("<br hidden>" + page).replace(" ", "") == expected.replace(" ", "")


_HIDING = [
    *("display:none", "DISPLAY : None !important", "display:/**/none", r"displ\61y:n\one"),
    *("display&#58;none", "display:block;display:none", "display:none!important;display:block"),
    *("visibility:hidden", "visibility: collapse", "opacity:0", "opacity:.0", "opacity:0%"),
    *("font-size:0", "font-size:0.0em", "font-size:1px", "font:0/0 a", "font:bold 0px serif"),
    *("color:transparent", "color:rgba(9, 9, 9, 0)", "max-height:0;overflow:hidden"),
    "position:absolute;left:-9999px",
]
_SHOWING = [
    *("display:none;display:block", "mso-display:none", "display:nonesuch", "/*display:none*/"),
    *("font-family:'a;display:none;'", "opacity:0.5", "font-size:0.9em", "font-size:10px"),
    *("font:12px/0 serif", "background-color:transparent", "height:0", "overflow:hidden"),
    *("left:-9999px", "height:0;min-height:9em;overflow:hidden", "color:rgba(0,0,0,0.8)"),
]


@pytest.mark.parametrize("css", _HIDING + _SHOWING)
def test_styles_that_hide_and_that_do_not(css):
    expected = "a c" if css in _HIDING else "a b c"
    assert seen(f'a <div style="{css}"><p><b>b</div> c') == expected
    if "&" not in css:
        assert seen(f"a <div class='y x'>b</div> c<style>i,.x{{{css}}}</style>") == expected


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("vi<div hidden>x</div>a<span HIDDEN=no>x</span>gra", "viagra"),
        ("<div hidden><div>x</div>x</div>a<template><p>x</template>b", "ab"),
        ("<p hidden>x<p>a<ul><li hidden>x<li>b</ul><div><span hidden>x</div>c", "a b c"),
        ("<table><tr><td hidden>x<td>a<tr hidden><td>x<tr><td>b", "a b"),
        ("<table hidden>a<tr><td>x</table><td hidden>b", "ab"),
        ("<img hidden>a<input type=hidden>b<i aria-hidden=true title='is hidden '>c", "abc"),
        ("<p><b hidden>x</p>x</b>a<div hidden/>x", "a"),
        ("<b><span hidden><div>a</b>b", "ab"),
        ("<div hidden style='display:block'>a", "a"),
        ("<div style='font-size:0'>x<p style='font-size:14px'>a<p style='font-size:2em'>x", "a"),
        ("<div style='font-size:0'><font size=2>a</font><table><td>b", "a b"),
        ("<div style='visibility:hidden'>x<i style='visibility:visible'>a", "a"),
        ("<div style='opacity:0'><i style='opacity:1'>x", ""),
        ("<span style='height:0;overflow:hidden'>a", "a"),
        ("<style>#x,p.y{display:none}</style><i id=x>x</i><p class=y>x</p><i class=y>a", "a"),
        ("<style>.x{display:none}</style><i class=x style='display:inline'>a", "a"),
        ("<style>#y{display:block}.x{display:none}</style><i class=x id=y>a", "a"),
        ("<style>.x{display:none}.y .x{display:block}</style><p class=y><i class=x>a", "a"),
        ("<style>@media (max-width:9em){.x{display:none}}</style><i class=x>a", "a"),
        (
            "<style>@media (max-width:9em){.x{display:block!important}}</style><i class=x hidden>a",
            "a",
        ),
        ("<style>@media screen{.x{display:none}}</style><i class=x>x</i>a", "a"),
        (
            "<style media=print>i{display:none}</style><!--<style>i{display:none}</style>--><i>a",
            "a",
        ),
    ],
)
def test_what_is_hidden_and_where_that_ends(page, expected):
    assert seen(page) == expected


_PADDING = "minutes of the last meeting " * 8000


@pytest.mark.parametrize(
    "hidden",
    [
        "<!--{}-->",
        "<style>{}</style>",
        "<div hidden>{}</div>",
        "<img alt='{}'>",
        "<script><!--{}</script>",
        "<style>i{{top:0}}/*{}*/</style>",
    ],
)
def test_unseen_padding_on_both_sides_leaves_the_text_alone(hidden):
    padding = hidden.format(_PADDING)
    header = b"Content-Type: text/html\nContent-Transfer-Encoding: base64\n\n"
    mail = stored(header + base64.encodebytes(f"{padding}the offer{padding}".encode()))
    parsed = Message(mail.envelope, mail.header_block, mail.body)
    assert body_features(parsed).text == " the offer "


@pytest.mark.parametrize("paragraph", ["<p>minutes</p>", "minutes<br>"])
def test_a_hidden_block_of_very_many_tags_ends_at_its_end_tag(paragraph):
    assert seen(f"<div style='display:none'>{paragraph * 15_000}</div>the offer") == "the offer"


def test_a_long_page_keeps_its_links_and_what_it_hides():
    image = f"<img src='data:{'A' * 200_000}' hidden>"
    page = read_page(
        f"{image}<i class=x>no</i><a href=//a.example>yes</a>{image}<style>.x{{opacity:0}}"
    )
    assert (page.text, page.urls[0]) == ("yes", "//a.example")


@pytest.mark.parametrize(
    "unit", ["<p><b>x", "<p style='top:0' a b>", "<style>i{top:0}</style>", "<!>"]
)
def test_the_work_on_a_crafted_page_is_bounded(unit):
    page = read_page(f"<br hidden>{unit * 100_000} the offer", pages=2)
    assert len(page.markup) < MAX_CHARACTERS
    assert page.text.endswith("the offer")
    # Past the steps the elements are not followed, so nothing more is hidden.
    assert "unread" not in seen(f"{unit}<b hidden>unread")
    assert seen(f"{unit * MAX_STEPS}<b hidden>unread"[-MAX_CHARACTERS:]).endswith("unread")


def test_past_the_limits_the_end_is_still_read():
    assert seen("start" + "<i>" * MAX_CHARACTERS + " end") == "start end"
    mail = stored(b"Content-Type: text/html\n\n<!--" + b"x\n" * EXTRA_HTML_BYTES + b"-->the offer")
    parsed = Message(mail.envelope, mail.header_block, mail.body)
    assert body_features(parsed).text == " the offer "


_NEVER_SHOWN = "script,style,title,iframe,noembed,noframes,template,[hidden]"


def letters_by_lexbor(page):
    tree = LexborHTMLParser("<!doctype html><body>" + page)
    for node in reversed(tree.css(_NEVER_SHOWN)):
        node.decompose()
    return "".join(tree.body.text().split())


def letters(page):
    return "".join(read_page(page).text.split())


def generated(pieces, count):
    chooser = random.Random(5)
    for _ in range(count):
        yield "".join(chooser.choices(pieces, k=chooser.randint(1, 14)))


_TOKENS = [
    *"<>/=\"'-! a&;#1\n",
    *(
        "<!--",
        "-->",
        "--!>",
        "<!",
        "<?",
        "</",
        "<i",
        "<p ",
        "<i x=",
        '<i x="',
        "</i",
        "&amp",
        "&#65",
    ),
    *("<style", "</style", "<script>", "</script>", "<title>", "</title ", "<xmp>", "</xmp>"),
    *("<textarea>", "</textarea>", "<iframe>", "</iframe>", "<br hidden>"),
]
_ELEMENTS = [
    *"abcdefghijklmnopqrstuvwxyz",
    *(
        form.format(name)
        for name in sorted(names("div p span b a ul li dd h1 h2 table tr td button center br"))
        for form in ("<{}>", "<{} hidden>", "</{}>")
    ),
]


def test_generated_tokens_read_as_in_lexbor():
    for page in generated(_TOKENS, 4000):
        assert letters(page) == letters_by_lexbor(page), page


def test_generated_nesting_hides_what_lexbor_hides():
    differing = 0
    for page in generated(_ELEMENTS, 4000):
        # Counted, since a browser moves text that strays between a table's cells.
        ours, theirs = Counter(letters(page)), Counter(letters_by_lexbor(page))
        assert ours >= theirs, page
        differing += ours != theirs
    # We reopen fewer misnested elements than a browser does, which can only show more.
    assert differing <= 2


def test_real_pages_read_as_in_lexbor(corpus):
    pages = []
    for path in sorted((corpus("spamassassin") / "spam").iterdir())[::6]:
        mail = stored(path.read_bytes())
        parts = Message(mail.envelope, mail.header_block, mail.body).content.body.text_parts
        pages += [part.texts()[0] for part in parts if part.media_type == "text/html"]
    assert len(pages) > 100
    for page in pages:
        unstyled = page.replace(":", ";")  # lexbor applies no styles.
        assert sorted(letters(unstyled)) == sorted(letters_by_lexbor(unstyled))


def content_of(message):
    mail = stored(message.encode())
    return Message(mail.envelope, mail.header_block, mail.body).content


def test_content_describes_links_images_and_hidden_text():
    page = (
        "<title>t</title><!--<a href=http://c.example>no</a>--><a name=top></a>"
        "<A title='href=x' HREF='http://a.example/?a&amp;b'> my <b>bank</b>&#46;example</a>"
        "<a href=http://b.example>pay<i hidden>xyz</i>ee<a href=#><IMG src=cid:1></a>"
        "<p hidden><a href=http://d.example>four</a></p>"
    )
    content = content_of(
        "Content-Type: multipart/alternative; boundary=b\n\n--b\n\nSee (https://e.example/x).\n"
        f"--b\nContent-Type: text/html\n\n{page}\n--b--\n"
    )
    assert content.anchors == [
        ("http://a.example/?a&b", "my bank.example"),
        ("http://b.example", "payee"),
        ("#", ""),
    ]
    assert content.urls == [*dict(content.anchors), "cid:1", "https://e.example/x"]
    assert (content.image_count, content.hidden_characters, content.html.strip()) == (1, 7, page)
    assert content.text_types == ["text/plain", "text/html"]


def test_urls_come_in_the_order_that_stored_models_know():
    page = "<iframe src=//c.example></iframe><a href=//a.example><img src='//b.example"
    assert read_page(page).urls == ["//a.example", "//b.example", "//c.example"]


def test_the_lists_of_links_are_bounded():
    links = "".join(f"<a href=/{number}>x</a>" for number in range(300))
    content = content_of("Content-Type: text/html\n\n" + links)
    assert (len(content.anchors), len(content.urls)) == (30, 100)
