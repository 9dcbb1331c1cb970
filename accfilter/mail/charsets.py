"""Turning bytes into text when the declared charset may be wrong, unknown or missing. Never raises."""

import codecs
import functools
from encodings.aliases import aliases

# Mailers label text with a charset and then write its superset.
_SUPERSETS = {
    "ascii": "utf_8",
    "latin_1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "cp950",
    "euc_kr": "cp949",
    "shift_jis": "cp932",
    "iso2022_jp": "iso2022_jp_ext",
    "tis_620": "cp874",
}
_NOT_CHARSETS = ("_codec", "rot_13", "mbcs")
# A closed table, because Python's codec registry caches every name that it is asked for.
_CODECS = {
    name.replace("_", ""): _SUPERSETS.get(codec, codec)
    for alias, codec in {
        **aliases,
        "koi8_u": "koi8_u",
        "windows_874": "cp874",
        "windows_31j": "cp932",
        "iso_8859_8_i": "iso8859_8",
    }.items()
    if not codec.endswith(_NOT_CHARSETS)
    for name in (alias, codec)
}
_PUNCTUATION = str.maketrans("", "", "-_ \"'")
_NOT_ASCII_COMPATIBLE = ("utf_16", "utf_32", "utf_7", "iso2022", "hz")


@functools.lru_cache(maxsize=64)
def _codec_for(charset: str) -> str:
    return _CODECS.get(charset.lower().translate(_PUNCTUATION), "utf_8")


def decode(data: bytes, charset: str = "") -> str:
    if not charset and data.isascii():
        return data.decode()
    codec = _codec_for(charset)
    if codec.startswith(_NOT_ASCII_COMPATIBLE):
        try:
            return data.decode(codec, "replace").encode("utf-8", "replace").decode()
        except RuntimeError:  # The ISO 2022 codecs raise this on some escape sequences.
            codec = "utf_8"
    try:
        # Text that is valid UTF-8 is almost never anything else, whatever its label says.
        # Not final: a sample may end in the middle of a character.
        text, used = codecs.utf_8_decode(data, "strict", False)
        if used == len(data) or codec == "utf_8":
            return text.removeprefix("\ufeff")
    except UnicodeDecodeError:
        pass
    text = data.decode(codec, "replace")
    if codec == "utf_8" and text.replace("\ufffd", "").isascii():
        return data.decode("cp1252", "replace")
    return text
