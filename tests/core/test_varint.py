import pytest

from underseal_core import varint
from underseal_core.errors import Truncated

# RFC 9000, appendix A.1, and then both ends of each size.
CASES = [
    ("c2197c5eff14e88c", 151288809941952652),
    ("9d7f3e7d", 494878333),
    ("7bbd", 15293),
    ("25", 37),
    ("00", 0),
    ("3f", 63),
    ("4040", 64),
    ("7fff", 16383),
    ("80004000", 16384),
    ("bfffffff", 2**30 - 1),
    ("c000000040000000", 2**30),
    ("ffffffffffffffff", 2**62 - 1),
]


@pytest.mark.parametrize(("text", "value"), CASES)
def test_shortest_form(text, value):
    data = bytes.fromhex(text)
    assert varint.encode(value) == data
    assert varint.decode(b"x" + data + b"y", 1) == (value, 1 + len(data))
    for size in range(len(data)):
        with pytest.raises(Truncated):
            varint.decode(data[:size])


@pytest.mark.parametrize("text", ["4025", "80000025", "c000000000000025"])
def test_longer_forms_are_valid(text):
    assert varint.decode(bytes.fromhex(text)) == (37, len(text) // 2)


@pytest.mark.parametrize("value", [-1, 2**62])
def test_out_of_range(value):
    with pytest.raises(ValueError, match="does not fit"):
        varint.encode(value)
