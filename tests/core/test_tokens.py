import pytest
from Crypto.PublicKey import RSA
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from support.data import data_json
from support.tokens import CHALLENGE, EPOCH, challenges_in, key, live, mint, sign
from underseal_core.errors import FormatError, TokenError
from underseal_core.protocol.token_keys import (
    CLOCK_SKEW,
    MIN_LIFETIME,
    TokenKey,
    TokenKeys,
    check,
    check_succession,
)
from underseal_core.tokens import batch, headers, type2
from underseal_core.tokens.blind_rsa import PublicKey
from underseal_publisher.issuer.signer import BlindSigner


def unhex(case):
    return {name: bytes.fromhex(value) for name, value in case.items()}


def begun(case):
    token_key, r = TokenKey(case["pkS"], 0), int.from_bytes(case["blind"])
    return token_key, type2.begin_with(
        token_key, case["token_challenge"], case["nonce"], case["salt"], r
    )


@pytest.mark.parametrize("index", range(4))
def test_rfc9474_vectors(index):
    case = data_json("privacypass/rfc9474.json")[index]
    n, e, d, p, q, inv = (int(case[name], 16) for name in ("n", "e", "d", "p", "q", "inv"))
    message, salt, blinded, blind_signature, signature = (
        bytes.fromhex(case[name])
        for name in ("input_msg", "salt", "blinded_msg", "blind_sig", "sig")
    )
    public, r = PublicKey(n, len(salt)), pow(inv, -1, n)
    assert public.blind(message, salt, r) == blinded
    signer = BlindSigner(RSA.construct((n, e, d, p, q), consistency_check=False).export_key())
    assert signer.sign(blinded) == blind_signature
    assert public.finalize(message, blind_signature, r) == signature


@pytest.mark.parametrize("index", range(5))
def test_rfc9578_vectors(index):
    case = unhex(data_json("privacypass/rfc9578-type2.json")[index])
    token_key, pending = begun(case)
    signer = BlindSigner(case["skS"])
    assert type2.encode_key(signer.n) == case["pkS"]
    assert pending.request == case["token_request"]
    assert signer.sign(type2.decode_request(pending.request)[1]) == case["token_response"]
    assert pending.finalize(token_key, case["token_response"]) == case["token"]
    keys = TokenKeys(case["token_challenge"], (token_key,))
    assert type2.verify(case["token"], keys)[0] == token_key


def test_rfc9577_challenge_vectors():
    *cases, decoy = map(unhex, data_json("privacypass/rfc9577-challenges.json"))
    assert len(cases) == 5
    for case in cases:
        challenge = type2.encode_challenge(
            case["issuer_name"], case["redemption_context"], case["origin_info"]
        )
        made = type2.token_input(case["nonce"], challenge, case["token_key_id"])
        assert made == case["token_authenticator_input"]
    with pytest.raises(FormatError, match="not of type 2"):
        type2.verify(decoy["token_authenticator_input"], live(0))


def test_rfc9577_header_vectors():
    cases = data_json("privacypass/rfc9577-headers.json")
    found = [challenges_in(case["www_authenticate"]) for case in cases]
    assert [len(each) for each in found] == [1, 1, 0]
    for case, [challenge] in zip(cases, found[:2], strict=False):
        wanted = case["challenges"][0]
        assert [part.hex() for part in challenge] == [
            wanted["token_challenge"],
            wanted["token_key"],
        ]
        assert case["www_authenticate"].startswith(headers.www_authenticate(*challenge))


@pytest.mark.parametrize("index", range(2))
def test_batch_vectors(index):
    vector = data_json("privacypass/batch-type2.json")[index]
    cases = [unhex(case) for case in vector["issuance"]]
    request, response = (bytes.fromhex(vector[n]) for n in ("token_request", "token_response"))
    assert batch.encode_request([begun(case)[1].request for case in cases]) == request
    signatures = [
        BlindSigner(case["skS"]).sign(one[3:])
        for case, one in zip(cases, batch.decode_request(request), strict=True)
    ]
    assert batch.encode_response(signatures) == response
    for case, signature in zip(cases, batch.decode_response(response, len(cases)), strict=True):
        token_key, pending = begun(case)
        assert pending.finalize(token_key, signature) == case["token"]


def test_no_changed_or_cut_token_verifies():
    token = mint()
    for at in range(len(token)):
        for bad in (token[:at], token[:at] + bytes([token[at] ^ 1]) + token[at + 1 :]):
            with pytest.raises(FormatError):
                type2.verify(bad, live(0))
    with pytest.raises(FormatError):
        type2.verify(token + b"\0", live(0))


def test_a_good_signature_under_another_challenge_or_key_is_refused():
    for token in (mint(0, type2.encode_challenge(b"issuer.example", bytes(32))), mint(1)):
        with pytest.raises(FormatError, match="not for this service"):
            type2.verify(token, live(0))


def test_two_signatures_on_one_input_are_one_token():
    both = [type2.begin_with(key(0), CHALLENGE, bytes(32), bytes([n]) * 48, 5) for n in (1, 2)]
    first, second = (one.finalize(key(0), sign(key(0), one.request)) for one in both)
    assert first != second
    assert type2.verify(first, live(0)) == type2.verify(second, live(0))


def test_a_signature_under_another_key_is_not_kept():
    pending = type2.begin(key(0), CHALLENGE)
    for response in (sign(key(1), pending.request[:3] + bytes(255) + b"\2"), b"", bytes(257)):
        with pytest.raises(FormatError):
            pending.finalize(key(0), response)


def test_the_request_does_not_show_the_encoded_message():
    first, second = (type2.begin(key(0), CHALLENGE) for _ in range(2))
    assert first.input != second.input
    assert first.blind != second.blind
    signature = sign(key(0), first.request)
    assert signature not in first.finalize(key(0), signature)


def test_a_message_that_shares_a_factor_with_the_modulus_is_not_blinded():
    with pytest.raises(FormatError, match="factor"):
        PublicKey(47 * (1 << 2042 | 1)).blind(b"", bytes(48), 47)


def test_keys_in_any_other_form_are_refused():
    spki, n = key(0).spki, type2.decode_key(key(0).spki).n
    small, even = type2.encode_key(n >> 1 | 1), type2.encode_key(n - 1)
    for bad in (b"", spki[:-1], spki + b"\0", spki[:-1] + b"\3", b"\0" + spki[1:], small, even):
        with pytest.raises(FormatError):
            type2.decode_key(bad)


@pytest.mark.parametrize(
    "form",
    [
        'PrivateToken token="{}"',
        "PrivateToken token={}",
        'privatetoken  TOKEN = "{}" ',
        'PrivateToken note="a, \\"b\\"", token="{}", more=1',
    ],
)
def test_authorization_forms(form):
    for token in (b"\xfb\xff" * 177, b"\xfb"):
        assert headers.token_in(form.format(headers.to_base64(token))) == token


@pytest.mark.parametrize(
    "value",
    [
        "",
        "Bearer abcd",
        'Bearer token="abcd"',
        "PrivateToken",
        'PrivateToken token="abcd',
        'PrivateToken token="ab!d"',
        'PrivateToken token="abcé"',
        'PrivateToken token="abcd", token="abcd"',
        'PrivateToken token="abcd", PrivateToken token="abcd"',
        f'PrivateToken token="{"abcd" * 3000}"',
    ],
    ids=lambda value: value[:50],
)
def test_bad_authorization(value):
    with pytest.raises(FormatError):
        headers.token_in(value)


@given(st.lists(st.none() | st.binary(min_size=256, max_size=256), min_size=1, max_size=4))
def test_a_batch_response_decodes_only_whole_and_for_its_count(signatures):
    data, count = batch.encode_response(signatures), len(signatures)
    assert batch.decode_response(data, count) == signatures
    for bad, n in ((data, count + 1), (data, count - 1), (data[:-1], count), (data + b"\0", count)):
        with pytest.raises(FormatError):
            batch.decode_response(bad, n)


def test_bad_batch_requests():
    one = bytes(259)
    for bad in (
        b"",
        b"\0",
        b"\x80\x00\x01\x03" + one,  # Not the shortest form.
        batch.encode_request([one, b"\0"]),
        batch.encode_request([one] * (batch.MAX_COUNT + 1)),
    ):
        with pytest.raises(FormatError):
            batch.decode_request(bad)


def test_a_new_key_is_asked_for_once_in_force_and_the_old_spent_while_it_must_stay():
    keys, start = live(1, 0), key(1).not_before
    assert (keys.current(start - 1), keys.assured(start - 1)) == (key(0), (key(0),))
    assert (keys.current(start), keys.assured(start)) == (key(1), (key(0), key(1)))
    assert keys.assured(keys.next_rotation - CLOCK_SKEW) == (key(1),)
    assert live(0).assured(0) == (key(0),)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [((0,), (0,)), ((0,), (1, 0)), ((1, 0), (2, 1)), ((1, 0), (1,)), ((0,), (3, 2))],
)
def test_lawful_successions(earlier, later):
    assert check_succession(live(*earlier), live(*later), EPOCH + 3 * MIN_LIFETIME) is None


def with_newest(**changes):
    return TokenKeys(CHALLENGE, (replace(key(1), **changes), key(0)))


@pytest.mark.parametrize(
    ("earlier", "later", "weeks", "why"),
    [
        ((0,), lambda: with_newest(not_before=EPOCH + 60), 9, "within 7 days"),
        ((0,), lambda: live(1, 0), 0.5, "within 7 days"),
        ((0,), lambda: with_newest(serial=0), 9, "out of order"),
        ((0,), lambda: with_newest(spki=key(0).spki), 9, "same byte"),
        ((0,), lambda: live(1), 1.5, "retired before"),
        ((0,), lambda: live(0, challenge=b"yours"), 9, "challenge"),
        ((1, 0), lambda: live(0), 9, "retired before"),
        ((2, 1), lambda: live(1, 0), 9, "out of order"),
        ((1, 0), lambda: with_newest(serial=5), 9, "published again"),
    ],
)
def test_unlawful_successions(earlier, later, weeks, why):
    with pytest.raises(TokenError, match=why):
        check_succession(live(*earlier), later(), EPOCH + int(weeks * MIN_LIFETIME))


def test_a_key_that_was_dated_back_is_found_by_who_saw_the_earlier_manifest():
    now = EPOCH + 5 * MIN_LIFETIME
    check(live(1, 0), now)
    with pytest.raises(TokenError, match="dated before"):
        check_succession(live(0), live(1, 0), now, since=now - 3600)
