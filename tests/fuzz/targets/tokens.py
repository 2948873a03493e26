"""Privacy Pass: headers, tokens, keys, requests and batches."""

from functools import cache

from fuzz.harness import Target, no_error
from support.tokens import CHALLENGE, challenges_in, key, live, mint, sign
from underseal_core.tokens import batch, headers, type2

target = Target()


@cache
def token():
    return mint()


@cache
def pending():
    return type2.begin(key(0), CHALLENGE)


@target.parser(
    lambda: [headers.authorization(token()).encode(), rb'Basic a, PrivateToken token="\A\A=="']
)
def authorization(data):
    found = headers.token_in(data.decode(errors="surrogateescape"))
    if len(found) <= type2.TOKEN_SIZE:
        with no_error():
            assert headers.token_in(headers.authorization(found)) == found
    type2.verify(found, live(0))


@target.parser(lambda: [headers.www_authenticate(CHALLENGE, key(0).spki).encode()])
def challenges(data):
    for found in challenges_in(data.decode(errors="surrogateescape")):
        assert found.challenge.startswith(type2.TOKEN_TYPE)


@target.parser(lambda: [token()])
def redemption(data):
    type2.verify(data, live(0))
    assert data == token()


@target.parser(lambda: [key(0).spki])
def token_key(data):
    assert type2.encode_key(type2.decode_key(data).n) == data


@target.parser(lambda: [batch.encode_request([pending().request] * n) for n in (1, 2)])
def batch_request(data):
    requests = batch.decode_request(data)
    assert batch.encode_request(requests) == data
    sign(key(0), requests[-1])


@target.parser(lambda: [batch.encode_response([None, sign(key(0), pending().request), None])])
def batch_response(data):
    signatures = batch.decode_response(data, 3)
    assert batch.encode_response(signatures) == data
    for signature in filter(None, signatures):
        finalized = pending().finalize(key(0), signature)
        with no_error():
            type2.verify(finalized, live(0))
