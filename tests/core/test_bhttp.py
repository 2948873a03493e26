import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.sealing import cuts, drain, every_split, split
from underseal_core import bhttp, varint
from underseal_core.bhttp import RequestDecoder, RequestHead, ResponseDecoder, ResponseHead
from underseal_core.bhttp.decoder import MAX_FIELDS, MAX_HEAD
from underseal_core.errors import FormatError, TooLarge, Truncated

FIELDS = (("a", "1"), ("empty", ""), ("a", "caf\xe9 \t2"))
REQUEST = RequestHead("POST", "https", "example.com:8443", "/v1/x?y=1", FIELDS)
RESPONSE = ResponseHead(200, FIELDS)
TRAILERS = (("t", "x"),)


def indeterminate(head, content=b"", trailers=()):
    pieces = bhttp.encode_content(content[:2]) + bhttp.encode_content(content[2:])
    return bhttp.encode_head(head) + pieces + bhttp.encode_end(trailers)


both_forms = pytest.mark.parametrize("encode", [bhttp.encode, indeterminate])
both_kinds = pytest.mark.parametrize("head", [REQUEST, RESPONSE], ids=["request", "response"])


def decoder_for(head, limit=1000):
    return RequestDecoder(limit) if isinstance(head, RequestHead) else ResponseDecoder(limit)


def decode(head, pieces):
    decoder = decoder_for(head)
    content = drain(decoder, pieces)
    return decoder.head, content, decoder.trailers


def strings(*parts):
    return b"".join(varint.encode(len(part)) + part.encode("latin-1") for part in parts)


@both_forms
@both_kinds
def test_every_split(encode, head):
    for pieces in every_split(encode(head, b"hello", TRAILERS) + bytes(3)):
        assert decode(head, pieces) == (head, b"hello", TRAILERS)


@both_forms
@both_kinds
def test_a_message_may_end_only_between_sections(encode, head):
    bare = head._replace(fields=())
    valid = {
        len(encode(bare)) - 3: (bare, b"", ()),
        len(encode(head)) - 2: (head, b"", ()),
        len(encode(head, b"hello")) - 1: (head, b"hello", ()),
    }
    data = encode(head, b"hello", TRAILERS)
    for size in range(len(data)):
        if size in valid:
            assert decode(head, [data[:size]]) == valid[size]
        else:
            with pytest.raises(Truncated):
                decode(head, [data[:size]])


names = st.text("abz09-_!", min_size=1, max_size=70)
values = st.text("ab \t\x01\xff", max_size=70).map(lambda value: value.strip(" \t"))
sections = st.lists(st.tuples(names, values), max_size=4).map(tuple)


@both_forms
@given(st.sampled_from([REQUEST, RESPONSE]), sections, st.binary(max_size=200), sections, cuts)
def test_round_trip(encode, head, fields, content, trailers, offsets):
    head = head._replace(fields=fields)
    pieces = split(encode(head, content, trailers), offsets)
    assert decode(head, pieces) == (head, content, trailers)


@both_forms
@both_kinds
def test_damage_gives_a_typed_error_or_a_valid_message(encode, head):
    data = encode(head, b"hello", TRAILERS)

    def outcome(pieces):
        with contextlib.suppress(FormatError):
            return decode(head, pieces)

    for offset in range(len(data)):
        for byte in b"\x00\x01\x0a\x40\x80\xff":
            damaged = data[:offset] + bytes([byte]) + data[offset + 1 :]
            result = outcome([damaged])
            assert result == outcome(split(damaged, [offset, offset + 1]))
            assert result is None or decode(head, [encode(*result)]) == result


def test_content_is_given_as_it_comes():
    decoder = ResponseDecoder()
    head = bhttp.encode_head(RESPONSE)
    decoder.feed(head[:-1])
    assert decoder.head is None
    decoder.feed(head[-1:])
    assert decoder.head == RESPONSE
    assert decoder.feed(b"\3one\3two\5th") == b"onetwoth"
    assert decoder.feed(b"r") == b"r"


def test_an_empty_write_does_not_end_the_content():
    assert bhttp.encode_content(b"") == b""


def test_numbers_may_be_longer_than_needed():
    assert decode(RESPONSE, [bytes.fromhex("4001 40c8")])[0] == ResponseHead(200)
    data = bytes.fromhex("4003 800000c8 4001 61 4000 4000 4001 78 80000000 4000")
    for pieces in every_split(data):
        assert decode(RESPONSE, pieces) == (ResponseHead(200, (("a", ""),)), b"x", ())


@both_forms
def test_names_are_folded(encode):
    data = encode(ResponseHead(200, [("Name", "V")]))
    assert b"name" in data
    assert decode(RESPONSE, [data.replace(b"name", b"NAME")])[0].fields == (("name", "V"),)


@pytest.mark.parametrize("part", ["method", "scheme", "authority", "path"])
@pytest.mark.parametrize("character", "\r\n\0 \t\x7f\xe9")
def test_bad_control_data(part, character):
    head = REQUEST._replace(**{part: getattr(REQUEST, part) + character})
    with pytest.raises(FormatError, match="method, scheme"):
        RequestDecoder(0).feed(b"\0" + strings(*head[:4]))
    with pytest.raises(FormatError, match="method, scheme"):
        bhttp.encode(head)


@pytest.mark.parametrize("change", [{"method": ""}, {"scheme": ""}, {"path": ""}, {"path": "x"}])
def test_missing_control_data(change):
    with pytest.raises(FormatError, match="method, scheme"):
        RequestDecoder(0).feed(b"\0" + strings(*REQUEST._replace(**change)[:4]))


@pytest.mark.parametrize(
    "field",
    [(name, "v") for name in ("", ":path", ":other", "a b", "a\n", "\xe9")]
    + [("n", value) for value in ("a\rb", "a\nb", "a\n", "a\0b", " a", "a\t", " ")],
)
def test_bad_field(field):
    line = strings(*field)
    with pytest.raises(FormatError, match="a field's"):
        ResponseDecoder().feed(b"\x01\x40\xc8" + varint.encode(len(line)) + line)
    with pytest.raises(FormatError, match="a field's"):
        bhttp.encode_end([field])


def test_a_value_outside_latin_1_is_not_encoded():
    with pytest.raises(FormatError, match="value"):
        bhttp.encode(ResponseHead(200, [("n", "€")]))


@pytest.mark.parametrize("status", [0, 99, 600])
def test_bad_status(status):
    with pytest.raises(FormatError, match="status"):
        ResponseDecoder().feed(b"\1" + varint.encode(status))
    with pytest.raises(FormatError, match="status"):
        bhttp.encode(ResponseHead(status))


@pytest.mark.parametrize("text", ["014064", "01406400", "034067016100 00"])
def test_an_informational_response_is_not_an_answer(text):
    with pytest.raises(Truncated):
        decode(RESPONSE, [bytes.fromhex(text)])


@pytest.mark.parametrize(("head", "indicators"), [(REQUEST, b"\1\3\4\6"), (RESPONSE, b"\0\2\5\7")])
def test_wrong_indicator(head, indicators):
    for indicator in indicators:
        with pytest.raises(FormatError, match="indicator"):
            decoder_for(head).feed(bytes([indicator]))


def test_a_field_line_may_not_overrun_its_section():
    with pytest.raises(FormatError, match="overruns"):
        ResponseDecoder().feed(b"\x01\x40\xc8\x03" + strings("a", "b"))


@both_forms
def test_padding_is_zeros(encode):
    for padding in (b"\1", b"\1\0", b"\0\1\0"):
        with pytest.raises(FormatError, match="zeros"):
            decode(REQUEST, [encode(REQUEST) + padding])


@both_forms
@both_kinds
def test_content_past_the_limit_is_refused_by_its_length(encode, head):
    assert drain(decoder_for(head, 5), [encode(head, b"hello") + bytes(100)]) == b"hello"
    data = encode(head, b"hello!")
    with pytest.raises(TooLarge):
        decoder_for(head, 5).feed(data[: data.index(b"llo!")])


@pytest.mark.parametrize(
    ("head", "start"),
    [(REQUEST, "00"), (RESPONSE, "0140c8"), (RESPONSE, "0340c8"), (RESPONSE, "0340c8000001 61")],
    ids=["control data", "section", "name", "trailer value"],
)
def test_a_long_head_is_refused_by_its_length(head, start):
    with pytest.raises(TooLarge):
        decoder_for(head).feed(bytes.fromhex(start) + varint.encode(MAX_HEAD + 1))


@both_forms
def test_limits_hold_over_the_whole_message(encode):
    half = "x" * (MAX_HEAD // 2)
    many = (("a", ""),) * MAX_FIELDS
    assert decode(RESPONSE, [encode(ResponseHead(200, many))])[0].fields == many
    for head, trailers in [
        (ResponseHead(200, many), TRAILERS),
        (ResponseHead(200, [("a", half)]), [("a", half)]),
        (REQUEST._replace(path="/" + half), [("a", half)]),
    ]:
        with pytest.raises(TooLarge):
            decode(head, [encode(head, b"", trailers)])


def test_informational_responses_are_bounded():
    with pytest.raises(TooLarge):
        ResponseDecoder().feed(b"\3" + b"\x40\x64\0" * MAX_HEAD)


def test_a_decoder_is_dead_after_an_error():
    decoder = ResponseDecoder()
    with pytest.raises(FormatError):
        decoder.feed(bhttp.encode(RESPONSE) + b"\1")
    with pytest.raises(FormatError, match="already"):
        decoder.finish()
