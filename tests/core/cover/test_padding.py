import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.sealing import drain, exchange
from underseal_core import bhttp
from underseal_core.cover.padding import FLOOR, pad, size_class, windows
from underseal_core.ohttp import hpke
from underseal_core.ohttp.exchange import ClientRequest
from underseal_core.ohttp.keyconfig import GatewayKey

KEY = GatewayKey.generate(1, hpke.XWING)


def test_short_messages_share_the_floor():
    assert {size_class(size) for size in range(FLOOR + 1)} == {2048}


def test_classes_are_as_coarse_as_12_percent_allows():
    size = FLOOR
    while size < 1 << 40:
        following = size_class(size + 1)
        assert size * 1.11 < following <= size * 1.12
        assert size_class(following) == following
        size = following


def test_classes_do_not_change():
    # A client with other classes than the rest would stand out.
    assert [size_class(size) for size in (2049, 10_000, 1 << 20, 32 << 20)] == [
        2288,
        10992,
        1139264,
        34130320,
    ]


@given(st.integers(0, 40_000))
def test_padding_keeps_the_meaning(size):
    message = bhttp.encode(bhttp.ResponseHead(200), b"\0x" * size)
    assert len(pad(message)) == size_class(len(message))
    assert drain(bhttp.ResponseDecoder(), [pad(message)]) == b"\0x" * size


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [1, 3000, 16384, 100_000])
def test_the_sealed_size_depends_on_the_class_alone(chunked, size):
    sizes = set()
    for length in (size, size_class(size) - 1, size_class(size)):
        request, (response, _) = (
            ClientRequest(KEY.config, chunked=chunked),
            exchange(KEY, chunked=chunked),
        )
        message = pad(b"x" * length)
        sizes.add((len(request.seal(message, final=True)), len(response.seal(message, final=True))))
    assert len(sizes) == 1


@pytest.mark.parametrize("size", [7, 2048, 1 << 20])
@pytest.mark.parametrize("length", [0, 2044, 5000])
def test_windows_hold_the_padded_message(length, size):
    parts = b"head", b"", bytes(range(1, 251)) * (length // 250) + b"x" * (length % 250)
    pieces, lasts = zip(*windows(parts, size), strict=True)
    assert b"".join(pieces) == pad(*parts)
    assert {len(piece) for piece in pieces[:-1]} <= {size}
    assert lasts == (False,) * (len(pieces) - 1) + (True,)
