"""Finding lines, and the fields in a header block (RFC 5322 2.2), each after a LF. Compiled."""

import cython
from cython.cimports.libc.string import memchr


@cython.cfunc
@cython.inline
@cython.wraparound(False)
@cython.exceptval(check=False)
def _at(block: bytes, place: cython.Py_ssize_t) -> cython.uchar:
    """Past the end lies NUL, which is no part of the syntax."""
    return block[place] if 0 <= place < len(block) else 0


@cython.cfunc
@cython.inline
def _find(data: bytes, byte: cython.uchar, place: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Return the length if the byte is not there. A call of `find` costs more than a line's search."""
    if not 0 <= place < len(data):
        return len(data)
    start = cython.declare(cython.p_char, data)
    found = cython.cast(cython.p_char, memchr(start + place, byte, len(data) - place))
    at: cython.Py_ssize_t = found - start if found else len(data)
    return at


@cython.cfunc
@cython.inline
def _line_end(block: bytes, place: cython.Py_ssize_t) -> cython.Py_ssize_t:
    return _find(block, ord("\n"), place)


def has_lone_cr(data: bytes) -> bool:
    place: cython.Py_ssize_t = _find(data, ord("\r"), 0)
    while _at(data, place + 1) == ord("\n"):
        place = _find(data, ord("\r"), place + 2)
    return place < len(data)


def has_lone_lf(data: bytes) -> bool:
    place: cython.Py_ssize_t = _line_end(data, 0)
    while place < len(data) and _at(data, place - 1) == ord("\r"):
        place = _line_end(data, place + 1)
    return place < len(data)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_blank(byte: cython.uchar) -> cython.bint:
    return byte in (ord(" "), ord("\t"))


@cython.cfunc
def _name_end(block: bytes, place: cython.Py_ssize_t) -> cython.Py_ssize_t:
    while ord("!") <= _at(block, place) <= ord("~") and _at(block, place) != ord(":"):
        place += 1
    return place


@cython.cfunc
def _value_start(block: bytes, place: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Return the place after the colon that follows a name, or 0 if none does."""
    while _is_blank(_at(block, place)):
        place += 1
    return place + 1 if _at(block, place) == ord(":") else 0


@cython.cfunc
def _value_end(block: bytes, place: cython.Py_ssize_t) -> cython.Py_ssize_t:
    place = _line_end(block, place)
    while _is_blank(_at(block, place + 1)):
        place = _line_end(block, place + 1)
    return place


def block_end(text: bytes) -> cython.Py_ssize_t:
    """Return the place of the LF that ends the header, or -1.

    As in Postfix, that is at the first line which is not a field, blank or not.
    """
    place: cython.Py_ssize_t = _value_end(text, 0)
    while place < len(text):
        name_end: cython.Py_ssize_t = _name_end(text, place + 1)
        if name_end == place + 1 or not _value_start(text, name_end):
            return place
        place = _value_end(text, name_end)
    return -1


def indexed(block: bytes, repeats: dict[bytes, list[bytes]]) -> dict[bytes, bytes]:
    """Map each lower-case name to its first value, and add its other values to `repeats`."""
    first: dict[bytes, bytes] = {}
    place: cython.Py_ssize_t = _line_end(block, 0)
    while place < len(block):
        name_end: cython.Py_ssize_t = _name_end(block, place + 1)
        start: cython.Py_ssize_t = _value_start(block, name_end)
        end: cython.Py_ssize_t = _value_end(block, name_end)
        if start and name_end > place + 1:
            name = block[place + 1 : name_end].lower()
            if name in first:
                repeats.setdefault(name, []).append(block[start:end])
            else:
                first[name] = block[start:end]
        place = end
    return first


def whole_fields(header: bytes) -> dict[bytes, list[bytes]]:
    """Map each lower-case name to its fields, in a header whose every line ends with CRLF.

    Return nothing if some line is no field.
    """
    fields: dict[bytes, list[bytes]] = {}
    place: cython.Py_ssize_t = 0
    while place < len(header):
        name_end: cython.Py_ssize_t = _name_end(header, place)
        end: cython.Py_ssize_t = _value_end(header, name_end)
        if name_end == place or not _value_start(header, name_end) or end == len(header):
            return {}
        fields.setdefault(header[place:name_end].lower(), []).append(header[place : end - 1])
        place = end + 1
    return fields


@cython.cfunc
def _spells(block: bytes, place: cython.Py_ssize_t, name: bytes) -> cython.bint:
    offset: cython.Py_ssize_t
    for offset in range(len(name)):
        byte: cython.uchar = _at(block, place + offset)
        if (byte | 0x20 if ord("A") <= byte <= ord("Z") else byte) != _at(name, offset):
            return False
    return True


def located(block: bytes, names: tuple[bytes, ...]) -> list[tuple[bytes, bytes, int, int]]:
    """Return the name, value, start and end of each field that has one of these lower-case names."""
    found = []
    name: bytes
    place: cython.Py_ssize_t = _line_end(block, 0)
    while place < len(block):
        end: cython.Py_ssize_t = _value_end(block, place + 1)
        for name in names:
            if _spells(block, place + 1, name):
                start: cython.Py_ssize_t = _value_start(block, place + 1 + len(name))
                if start:
                    found.append((name, block[start:end], place, end))
        place = end
    return found
