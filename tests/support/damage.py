"""Hypothesis strategies that damage a valid JSON or MessagePack document."""

import msgspec
from hypothesis import strategies as st

_DEEP = 100_000
# What an encoder would refuse to write, or never choose to.
ODD_JSON = [
    b"[" * _DEEP + b"]" * _DEEP,
    b'{"a":' * _DEEP + b"1" + b"}" * _DEEP,
    *(b"[" * depth + b"]" * depth for depth in (900, 950, 990)),
    b"9" * 5000,
    b"1e999999",
    b"-0",
    b"NaN",
    b'"\\ud800"',
    b'{"\\udfff": 1}',
    b'"\xed\xa0\x80"',
    b'"\xff"',
    b'"\\u0000"',
]
ODD_MESSAGEPACK = [
    b"\x91" * 3000 + b"\x01",
    b"\x81\xa1a" * _DEEP + b"\x01",
    *(header + b"\xff\xff\xff\xff" for header in (b"\xdd", b"\xdf", b"\xdb", b"\xc6")),  # lengths
    b"\xcf" + b"\xff" * 8,
    b"\xa3\xed\xa0\x80",
    b"\xa1\xff",
    b"\x81\xa1\xff\x01",
    b"\x81\x90\x01",
    b"\xa2a\x00",
    b"\xd7\xff" + b"\xff" * 8,  # a time
    b"\xc1",
]

_SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([-1, 0, 1, 2, 2**31 - 1, 2**31, 2**63, 2**64 - 1]),
    st.floats(),
    st.text(max_size=8),
)
VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3)
    | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


def places(value, path=()):
    """The path to each value in a document, and to a new key in each of its maps."""
    yield path
    if isinstance(value, dict):
        yield (*path, "unknown")
        for key, item in value.items():
            yield from places(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from places(item, (*path, index))


def replaced(value, path, new):
    if not path:
        return new
    step, *rest = path
    copy = dict(value) if isinstance(value, dict) else list(value)
    copy[step] = replaced(value[step], rest, new) if rest else new
    return copy


def with_each_oddity(document, codec, oddities):
    for path in places(document):
        for oddity in oddities:
            yield codec.encode(replaced(document, path, msgspec.Raw(oddity)))


@st.composite
def spliced(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 8)) :]


def damaged(document, codec, oddities):
    """Encodings of `document` in which one value is another, or a few bytes are."""
    paths = st.sampled_from(list(places(document)))
    values = VALUES | st.sampled_from(oddities).map(msgspec.Raw)
    changed = st.builds(
        lambda path, new: codec.encode(replaced(document, path, new)), paths, values
    )
    return changed | spliced(codec.encode(document))
