"""Binary HTTP requests and responses, and the cover records inside a response."""

from functools import partial

from fuzz.harness import Target, however_cut, no_error
from underseal_core import bhttp, cover

target = Target()

FIELDS = (("content-type", "application/json"), cover.request_field(cover.Mode.STREAM))
REQUEST = bhttp.RequestHead("POST", "https", "example.com", "/v1/messages?beta=true", FIELDS)
RESPONSE = bhttp.ResponseHead(200, FIELDS)


def messages(head):
    yield bhttp.encode(head)
    yield bhttp.encode(head, b"content" * 10, FIELDS) + bytes(5)
    yield bhttp.encode_head(head) + bhttp.encode_content(b"piece") * 2 + bhttp.encode_end(FIELDS)


def decode(kind, pieces):
    decoder = kind(4096)
    content = b"".join(map(decoder.feed, pieces))
    decoder.finish()
    return decoder.head, content, decoder.trailers


def round_trip(kind, data):
    message = however_cut(partial(decode, kind), data)
    with no_error():
        assert decode(kind, [bhttp.encode(*message)]) == message
    return message[0]


@target.parser(lambda: messages(REQUEST))
def request(data):
    cover.requested_mode(round_trip(bhttp.RequestDecoder, data).fields)


@target.parser(lambda: [*messages(RESPONSE), b"\x01\x40\x67\x00" + bhttp.encode(RESPONSE)[1:]])
def response(data):
    round_trip(bhttp.ResponseDecoder, data)


def covered():
    for close in (cover.Shaper.end, cover.Shaper.abort):
        shaper, decoder = cover.Shaper(cover.Mode.STREAM), bhttp.ResponseDecoder()
        shaper.head(200, "text/event-stream")
        shaper.data(b"first")
        content = decoder.feed(shaper.tick())
        shaper.data(b"last")
        close(shaper)
        yield content + decoder.feed(shaper.tick())


def unshape(pieces):
    unshaper = cover.Unshaper()
    data = b"".join(map(unshaper.feed, pieces))
    unshaper.finish()
    return unshaper.head, data


@target.parser(covered)
def cover_records(data):
    head, _ = however_cut(unshape, data)
    assert 200 <= head[0] <= 599
