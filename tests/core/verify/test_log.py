import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from support.tlog import LOG, NOW, ORIGIN, TRUST, WITNESSES, MemoryLog, entry, filler, release
from underseal_core.errors import ConfigError, FormatError, VerificationError
from underseal_core.tlog import checkpoint, note, policy, proof
from underseal_core.tlog.keys import KeyType, Signer, Verifier
from underseal_core.tlog.note import Note
from underseal_core.verify import log
from underseal_core.verify.witnesses import CLOCK_SKEW, policy_of

SMALL = MemoryLog([entry("old"), *filler(3), entry("new")])
STAPLED = SMALL.stapled({"a": NOW, "b": NOW})
AGE = TRUST.max_age
A, B = (WITNESSES[name].verifier.vkey for name in "ab")


def refused(stapled, reason):
    with pytest.raises(VerificationError, match=reason) as caught:
        log.verify(stapled, TRUST, NOW)
    assert caught.value.check == "log"


def with_note(signed):
    return replace(STAPLED, proof=proof.parse(STAPLED.proof)._replace(note=signed).encode())


def test_the_last_leaf_is_the_manifest():
    verified = log.verify(STAPLED, TRUST, NOW)
    assert (verified.size, verified.root) == (5, SMALL.root)
    assert verified.manifest.releases == (release("new"),)
    assert verified.summary == f"entry 4 is the last in {ORIGIN}, cosigned by a, b"


def test_an_earlier_leaf_is_refused():
    refused(SMALL.stapled(index=0), "not the log's last entry")


def test_an_unpublished_manifest_is_refused():
    refused(replace(STAPLED, manifest=entry("special")), "not in the log")


def test_a_leaf_that_is_no_manifest_is_refused():
    refused(MemoryLog([b'{"version":2}']).stapled(), "manifest is malformed")


def test_tiles_must_give_the_root_and_strangers_are_dropped():
    refused(replace(STAPLED, tiles={}), "missing")
    refused(replace(STAPLED, tiles={"tile/0/000.p/5": bytes(160)}), "do not give")
    more = replace(STAPLED, tiles=STAPLED.tiles | {"tile/0/000": bytes(8192)})
    assert log.verify(more, TRUST, NOW).edge == STAPLED.tiles


def test_another_key_under_the_logs_name_is_refused():
    impostor = Signer.generate(ORIGIN, KeyType.ED25519)
    refused(MemoryLog(SMALL.entries, impostor).stapled(), "not signed by a log")


def test_another_origin_under_the_logs_key_is_refused():
    other = Note(SMALL.note().text.replace(b"releases", b"staging"), ())
    refused(
        with_note(other.signed(k.sign(other, NOW) for k in (LOG, *WITNESSES.values()))), "origin"
    )


@pytest.mark.parametrize(
    ("times", "expires"),
    [
        ({"a": NOW, "b": NOW - 10, "c": NOW - 20}, NOW - 10 + AGE),
        ({"a": NOW, "b": NOW - AGE}, NOW),
        ({"a": 1, "b": NOW, "c": NOW + CLOCK_SKEW}, NOW + AGE),
        ({"a": NOW + 10**6, "b": NOW, "c": NOW - 5}, NOW - 5 + AGE),
    ],
)
def test_a_head_lasts_as_long_as_its_quorum(times, expires):
    assert log.verify(SMALL.stapled(times), TRUST, NOW).expires == expires


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ({}, "too few"),
        ({"b": NOW}, "too few"),
        ({"a": NOW, "b": NOW - AGE - 1, "c": NOW - AGE - 1}, "stale"),
        ({"a": NOW, "b": 0}, "stale"),
        ({"a": NOW, "b": NOW + CLOCK_SKEW + 1}, "future"),
    ],
)
def test_stale_and_future_cosignatures_do_not_count(times, reason):
    refused(SMALL.stapled(times), reason)


def test_a_cosignature_without_a_time_is_never_fresh():
    with pytest.raises(VerificationError):
        log.verify(SMALL.stapled({"b": 0, "c": 0}), TRUST, 5)


@pytest.mark.parametrize("line", range(4))
@pytest.mark.parametrize("byte", [7, -1])
def test_one_bad_line_by_a_known_key_sinks_the_note(line, byte):
    signed = SMALL.note()
    value = bytearray(signed.signatures[line].value)
    value[byte] ^= 1
    forged = signed.signatures[line]._replace(value=bytes(value))
    refused(with_note(signed.signed([forged])), "not valid")


def test_a_witness_votes_once_and_a_stranger_not_at_all():
    signed = SMALL.note({"a": NOW})
    again = WITNESSES["a"].sign(signed, NOW - 1)
    refused(with_note(Note(signed.text, (*signed.signatures, again))), "two lines")
    stranger = Signer.generate("b.test", KeyType.ED25519_COSIGNATURE).sign(signed, NOW)
    refused(with_note(signed.signed([stranger])), "too few")
    assert log.verify(with_note(SMALL.note().signed([stranger])), TRUST, NOW).size == 5


def test_the_summary_says_which_witnesses_are_not_independent():
    one = log.verify(STAPLED, replace(TRUST, own_witnesses=("a",)), NOW).summary
    assert one.endswith("by b, 1 of the publisher's own witnesses (not independent)")
    two = log.verify(STAPLED, replace(TRUST, own_witnesses=("a", "c")), NOW).summary
    assert two.endswith("the publisher alone can make a quorum")


@given(st.integers(0, len(STAPLED.proof) - 1), st.binary(max_size=2), st.booleans())
def test_an_edited_proof_fails_the_check_and_nothing_else(at, junk, cut):
    edited = STAPLED.proof[:at] + junk + (b"" if cut else STAPLED.proof[at + 1 :])
    if edited != STAPLED.proof:
        refused(replace(STAPLED, proof=edited), "log check")


def test_a_proof_may_have_an_extra_line():
    extra = STAPLED.proof.replace(b"index", b"extra YQ==\nindex", 1)
    assert proof.parse(extra) == proof.parse(STAPLED.proof)


@pytest.mark.parametrize(
    "size", [b"05", b"+5", b"5 ", b"5_0", b"-5", b"", b"%d" % 2**63, "\u0665".encode(), b"9" * 5000]
)
def test_a_size_has_one_spelling(size):
    with pytest.raises(FormatError):
        checkpoint.parse(Note(SMALL.note().text.replace(b"\n5\n", b"\n%s\n" % size), ()))


@pytest.mark.parametrize(
    "data",
    [
        "text\n",
        "text\n\n",
        "text\n\n— key AAAAAAA=",
        "text\n\n- key AAAAAAA=\n",
        "text\n\n— key AAAAAAB=\n",
        "text\n\n— key AAAAAA==\n",
        "text\n\n— k+y AAAAAAA=\n",
        "text\n\n— k\u2028y AAAAAAA=\n",
        "text\r\n\n— key AAAAAAA=\n",
        "\udcff\n\n— key AAAAAAA=\n",
        pytest.param("text\n\n" + "".join(f"— {n} AAAAAAA=\n" for n in range(101)), id="lines"),
        pytest.param("t" * note.MAX_SIZE + "\n\n— key AAAAAAA=\n", id="size"),
    ],
)
def test_malformed_notes(data):
    assert note.parse("text\n\n— key AAAAAAA=\n".encode()).text == b"text\n"
    with pytest.raises(FormatError):
        note.parse(data.encode(errors="surrogateescape"))


@pytest.mark.parametrize("kind", KeyType)
def test_keys_survive_their_text_form(kind):
    signer = Signer.generate("key.test", kind)
    assert Signer.parse(signer.private_key()).verifier == Verifier.parse(signer.verifier.vkey)
    with pytest.raises(FormatError, match="id"):
        Verifier.parse(signer.verifier.vkey.replace("key.test", "other.test"))
    with pytest.raises(FormatError, match="id"):
        Signer.parse(signer.private_key().replace("key.test", "other.test"))
    with pytest.raises(FormatError, match="length"):
        Verifier.parse(Verifier("key.test", kind, bytes(31)).vkey)


def test_an_operator_with_two_keys_has_one_vote():
    rules = policy.parse(
        TRUST.policy.replace("group most 2 a b c", "\n # x\ngroup\tab any a b\ngroup most all ab c")
    )
    assert rules.quorum_time({"a": 1, "b": 2}) is None
    assert rules.quorum_time({"a": 1, "b": 2, "c": 3}) == 2


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("quorum most", "quorum none", "revocation"),
        ("quorum most", "", "one `quorum`"),
        ("quorum most", "quorum most\nquorum a", "one `quorum`"),
        ("quorum most", "quorum few", "line 6.*defines 'few'"),
        ("quorum most", "quorum most\r", "carriage return"),
        ("quorum most", "quorum most # comment", "expected"),
        ("most 2", "most 0", "threshold"),
        ("most 2", "most 4", "threshold"),
        ("a b c", "a a c", "twice"),
        ("a b c", "a b none", "defines 'none'"),
        ("group most", "group a", "taken"),
        ("witness c", "witness none", "taken"),
        (B, Verifier("alias", KeyType.ED25519_COSIGNATURE, Verifier.parse(A).public).vkey, "same"),
        (B, LOG.verifier.vkey, "a log's key"),
        (LOG.verifier.vkey, A, "a witness's key"),
        ("log log", "#", "one `log`"),
        (
            "group",
            f"log {Signer('two', KeyType.ED25519, bytes(32)).verifier.vkey}\ngroup",
            "one `log`",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_bad_policies(old, new, reason):
    with pytest.raises(ConfigError, match=reason):
        policy_of(replace(TRUST, policy=TRUST.policy.replace(old, new)))


def test_own_witnesses_must_be_in_the_policy():
    with pytest.raises(ConfigError, match="own_witnesses names 'd'"):
        policy_of(replace(TRUST, own_witnesses=("d",)))
