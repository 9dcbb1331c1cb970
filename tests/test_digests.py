import hashlib
import random

from accfilter.state.memory import subjects
from accfilter.state.memory.digests import subject_of
from accfilter.state.memory.index import MemoryIndex
from accfilter.state.memory.users import CODE_BYTES


def test_the_digest_is_hashlibs_at_every_length():
    dice = random.Random(0)
    for letters in ("ab.-", "a\0\x7fé€\udc80\U0001f600"):
        for length in range(400):
            text = "".join(dice.choices(letters, k=length))
            expected = hashlib.blake2b(text.encode("utf-8", "replace"), digest_size=8).digest()
            assert subject_of(text, range(1 << 16)) == (int.from_bytes(expected[:2]), expected[2:])


def test_only_a_change_in_whom_users_write_to_outdates_a_search_for_look_alikes():
    index, code = MemoryIndex(), bytes(CODE_BYTES)
    written, seen = b"aaaaaa" + code + b"\x01", b"bbbbbb" + code + b"\x80"
    versions = []
    for summary in (written, written + seen, written + b"bbbbbb" + code + b"\x81", written, b""):
        index.update({7: summary})
        versions.append(index.written_version)
    assert versions == [1, 1, 2, 3, 4]


def test_each_known_domain_is_found_until_its_bucket_is_emptied():
    known, index, summaries = [f"firm{number}.example" for number in range(3000)], MemoryIndex(), {}
    for bucket, key in map(subjects.domain, known):
        summaries[bucket] = summaries.get(bucket, b"") + key + bytes(CODE_BYTES) + b"\1"
    index.update(summaries)
    assert index.known_domains([*(f"x{name}" for name in known), *known], []) == known
    assert index.known_domains([], [(name[:-1], "") for name in known]) == known
    assert not index.known_domains([], [(name, "") for name in known])
    index.update(dict.fromkeys(summaries, b""))
    assert not index.known_domains(known, [])
