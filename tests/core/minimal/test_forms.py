from contextlib import suppress
from email import message_from_bytes, policy

import httpx
import pytest

from support.request_table import either_table  # noqa: F401
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.protocol.manifest import Model

pytestmark = pytest.mark.usefixtures("either_table")

PATH = "/v1/audio/transcriptions"
MODEL = Model("m", "0" * 64, "vllm")
SOUND = b"RIFF\x00\xff\r\n--\r\n\r\n--x"
FIELDS = [("content-type", "multipart/form-data; boundary=b")]


def upload(file=("alice.wav", SOUND), **data):
    request = httpx.Request("POST", "http://x", data={"model": "m", **data}, files={"file": file})
    return minimal.parse("POST", PATH, request.headers.items(), request.read())


def by_hand(*parts):
    return b"".join(b"--b\r\nContent-Disposition: form-data" + part + b"\r\n" for part in parts)


def parts(fields, body):
    """Read back by the standard library's parser."""
    head = f"content-type: {dict(fields)['content-type']}\r\n\r\n".encode()
    message = message_from_bytes(head + body, policy=policy.HTTP)
    assert not message.defects
    return [
        (
            p.get_param("name", header="content-disposition"),
            p.get_filename(),
            p.get_payload(decode=True),
        )
        for p in message.iter_parts()
    ]


def test_a_form_keeps_its_content_and_loses_its_names():
    granularities = {"timestamp_granularities[]": ["word", "segment"]}
    call = upload(prompt="né\r\n1.0", language="1.0", user="alice", stream="true", **granularities)
    assert (call.model, call.stream) == ("m", True)
    once = call.minimal(MODEL)
    assert parts(*once) == [
        ("file", "audio.wav", SOUND),
        ("language", None, b"1.0"),
        ("model", None, b"m"),
        ("prompt", None, "né\r\n1.0".encode()),
        ("stream", None, b"true"),
        ("timestamp_granularities[]", None, b"word"),
        ("timestamp_granularities[]", None, b"segment"),
    ]
    assert minimal.parse("POST", PATH, *once).minimal(MODEL) == once


def test_two_libraries_send_the_same_bytes():
    body = b"a preamble\r\n" + by_hand(
        b"; name=temperature\r\nContent-Type: text/plain\r\n\r\n0",
        b"; name=file; filename*=UTF-8''b%C3%B6b.WAV\r\nX-Device: phone\r\n\r\n" + SOUND,
        b'; name="model"\r\n\r\nm',
    )
    quoted = [("Content-Type", 'Multipart/Form-Data; charset=utf-8; boundary="b"')]
    other = minimal.parse("POST", PATH, quoted, body + b"--b--")
    assert other.minimal(MODEL) == upload(temperature="0.0").minimal(MODEL)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (("C:\\alice\\Memo 3.M4A", SOUND), "audio.m4a"),
        (("blob", SOUND, "audio/webm;codecs=opus"), "audio.webm"),
        (("upload", SOUND, "audio/x-wav"), "audio.wav"),
        (("from.alice", SOUND, "audio/alice"), "audio"),
    ],
)
def test_only_the_format_of_a_file_is_kept(file, name):
    fields, body = upload(file).minimal(MODEL)
    assert parts(fields, body)[0] == ("file", name, SOUND)
    assert b"alice" not in body


def test_a_file_that_holds_a_form_stays_one_part():
    inner = upload().minimal(MODEL)[1]
    assert parts(*upload(("a.wav", inner)).minimal(MODEL))[0] == ("file", "audio.wav", inner)


@pytest.mark.parametrize("data", [{"temperature": "warm"}, {"stream": "1"}])
def test_a_refusal_names_the_field(data):
    with pytest.raises(Refusal, match=f"`{min(data)}`"):
        upload(**data).minimal(MODEL)


@pytest.mark.parametrize(
    ("fields", "body", "reason"),
    [
        ([("content-type", "application/json")], b"", "Content-Type"),
        ([("content-type", "multipart/form-data")], b"", "boundary"),
        (FIELDS, by_hand(b"\r\n\r\nm"), "no name"),
        (FIELDS, by_hand(b"; name=model\r\n\r\n\xff"), "UTF-8"),
        (FIELDS, by_hand(*[b"; name=file\r\n\r\nx"] * 2), "more than one"),
        (FIELDS, by_hand(b"; name=file\r\nContent-Transfer-Encoding: base64\r\n\r\n"), "encoding"),
        pytest.param(FIELDS, by_hand(*[b"; name=a\r\n\r\n"] * 257), "256 parts", id="many"),
    ],
)
def test_a_malformed_form_is_refused(fields, body, reason):
    with pytest.raises(Refusal, match=reason):
        minimal.parse("POST", PATH, fields, body + b"--b--\r\n")


def test_a_form_cut_anywhere_is_refused():
    fields, body = upload().minimal(MODEL)
    for end in range(len(body) - 2):
        with pytest.raises(Refusal):
            minimal.parse("POST", PATH, fields, body[:end])


@pytest.mark.parametrize(
    "parameter",
    [
        *(b"name*=bad''%ff", b"name*0=a; name*=b", b"name*" + b"9" * 1900 + b"=a", b"name=\xff"),
        *(b"name=file; filename*=\x00''a.wav", b"name=file; filename*=idna''%ff.wav"),
        *(b"name=file; filename*=undefined''a", b"name=file; filename=\xff.wav"),
    ],
    ids=range(8),
)
def test_odd_parameters_raise_nothing_but_refusals(parameter):
    body = by_hand(b"; name=model\r\n\r\nm", b"; " + parameter + b"\r\n\r\nx") + b"--b--"
    boundary = parameter.decode("latin-1").rpartition("name")[2]
    for fields in FIELDS, [("content-type", "multipart/form-data; boundary" + boundary)]:
        with suppress(Refusal):
            assert minimal.parse("POST", PATH, fields, body).minimal(MODEL)


def test_an_unknown_part_is_dropped_and_a_false_switch_asks_for_nothing():
    call = upload(surprise="1", use_beam_search="false", n="1")
    assert (call.minimal(MODEL), call.dropped) == (upload().minimal(MODEL), "surprise")
