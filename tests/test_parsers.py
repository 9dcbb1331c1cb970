"""No parser raises, whatever is done to its input."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed import parsers

_TROUBLE = [
    b"\0",
    b"\r",
    b"\n",
    b"\n\n",
    b"\xff",
    b'"',
    b"\\",
    b"(",
    b"[",
    b"{",
    b"<",
    b"=?",
    b"9" * 5000,
    b"-1",
    b"null",
]
edits = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 12), st.binary(max_size=4) | st.sampled_from(_TROUBLE)
    ),
    max_size=5,
)


@pytest.mark.parametrize("parser", parsers.PARSERS, ids=lambda parser: parser.__name__)
def test_mutated_input(parser):
    @settings(max_examples=300)
    @given(st.sampled_from(parsers.PARSERS[parser]()), edits)
    def holds(data, changes):
        for place, removed, added in changes:
            start = int(place * len(data))
            data = data[:start] + added + data[start + removed :]
        parser(data)

    holds()
