"""Short cuts for tests of the codecs."""

import itertools

from hypothesis import strategies as st

from underseal_core.ohttp import exchange as ohttp

LIMIT = 1 << 26

cuts = st.lists(st.integers(0, 1 << 20), max_size=12)


def split(data, offsets):
    """Cut `data` at each offset, taken modulo its size. Some pieces may be empty."""
    edges = [0, *sorted(offset % (len(data) + 1) for offset in offsets), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def every_split(data):
    """Each way to cut `data` in two, and then byte by byte."""
    for offset in range(len(data) + 1):
        yield [data[:offset], data[offset:]]
    yield [data[offset : offset + 1] for offset in range(len(data))]


def drain(reader, pieces):
    """Feed a reader of any layer to its end."""
    return b"".join([reader.feed(piece) for piece in pieces]) + (reader.finish() or b"")


def server_request(key, *, chunked, limit=LIMIT):
    return ohttp.ServerRequest({key.config.key_id: key}, chunked=chunked, limit=limit)


def exchange(key, *, chunked, limit=None):
    """The two ends of the response to a fresh request."""
    client = ohttp.ClientRequest(key.config, chunked=chunked)
    server = server_request(key, chunked=chunked)
    drain(server, [client.seal(b"request", final=True)])
    return server.response(), client.response(limit)
