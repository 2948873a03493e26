"""A request's images are measured before a model server decodes them."""

import json
import random
import zlib
from base64 import b64decode, b64encode, encodebytes

import pytest

from support.images import HEADS
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server, images

PIXELS, IN_BLOCKS = 300 * 7, 320 * 32
JPEG = b64decode(HEADS["jpeg"])


@pytest.fixture(autouse=True)
def no_floor(monkeypatch):
    monkeypatch.setattr(images, "LEAST_PIXELS", 0)


def measures(text, pixels, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 2 * pixels)
    images.require_small([text, f"data:image/png;base64,{text}"])
    monkeypatch.setattr(images, "MAX_PIXELS", 2 * pixels - 1)
    with pytest.raises(Refusal, match="fewer or smaller"):
        images.require_small([text, text])


@pytest.mark.parametrize("name", HEADS)
def test_each_format_is_measured_however_its_base64_is_written(name, monkeypatch):
    for text in (
        HEADS[name],
        HEADS[name].rstrip("="),
        encodebytes(b64decode(HEADS[name])).decode(),
    ):
        measures(text, IN_BLOCKS if name == "jpeg" else PIXELS, monkeypatch)


def test_a_jpeg_is_measured_past_long_notes_and_the_thumbnail_in_them(monkeypatch):
    thumbnail = b"\xff\xd8\xff\xc0\0\x0b\x08\0\1\0\1".ljust(0xFFFD)
    notes = (b"\xff\xff\xe1\xff\xff" + thumbnail) * 5
    measures(b64encode(JPEG[:2] + notes + JPEG[2:]).decode(), IN_BLOCKS, monkeypatch)


@pytest.mark.parametrize(("side", "pixels"), [(1, PIXELS), (100, 100 * 100)])
def test_a_webp_counts_as_its_canvas_or_its_picture(side, pixels, monkeypatch):
    data = b64decode(HEADS["alpha"])
    changed = data[:24] + (side - 1).to_bytes(3, "little") * 2 + data[30:]
    measures(b64encode(changed).decode(), pixels, monkeypatch)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"BM" + bytes(60),
        b"P6 16000 16000 255\n",
        b"\0\0\x0a" + b"\x7f" * 20,  # TGA, which has no signature.
        b"\x89PNG\r\n\x1a\n\0\0\0\4CgBI" + bytes(40),
        b64decode(HEADS["png"])[:20],
        JPEG[:60],
        JPEG[:2] + b"\xff\0\0\2" + JPEG[2:],
        JPEG[:2] + b"\0\xe0\0\2" + JPEG[2:],
        JPEG[:2] + b"\xff\xe0\0\2" * images.MAX_SEGMENTS + JPEG[2:],
    ],
    ids=range(10),
)
def test_what_cannot_be_measured_is_refused(data):
    with pytest.raises(Refusal, match="must be a whole PNG"):
        images.require_small([b64encode(data).decode()])


@pytest.mark.parametrize("data", [b"RIFF\n\0\0\0WAVE", b"ID3", b"fLaC", b"\xff\xfb"])
def test_audio_has_no_pixels(data, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", PIXELS)
    images.require_small([b64encode(data).decode(), HEADS["png"]])


@pytest.mark.parametrize("text", [HEADS["png"], b64encode(b"ID3").decode()])
def test_a_request_has_at_most_64_however_small(text, monkeypatch):
    monkeypatch.undo()
    images.require_small([text] * 64)
    with pytest.raises(Refusal, match="fewer or smaller"):
        images.require_small([text] * 65)


def png_holding(data, piece):
    parts = [data[at : at + piece] for at in range(0, len(data), piece)]
    chunks = [len(part).to_bytes(4) + b"IDAT" + part + bytes(4) for part in parts]
    return b64encode(b64decode(HEADS["png"])[:33] + b"".join(chunks) + b"\0\0\0\0IEND").decode()


@pytest.mark.parametrize("piece", [100, 1 << 20])
def test_what_a_png_inflates_to_counts_whatever_its_header_says(piece, monkeypatch):
    monkeypatch.setattr(images, "MAX_INFLATED", 1 << 20)
    half = png_holding(zlib.compress(bytes(1 << 19), 0), piece)
    images.require_small([half, half])
    with pytest.raises(Refusal, match="1 MiB of data"):
        images.require_small([half, png_holding(zlib.compress(bytes((1 << 19) + 1), 1), piece)])
    with pytest.raises(Refusal, match="must be a whole PNG"):
        images.require_small([png_holding(zlib.compress(bytes(1 << 21), wbits=-15), piece)])


def test_a_png_that_would_be_inflated_in_another_way_is_refused(monkeypatch):
    monkeypatch.setattr(images, "MAX_INFLATED", 1 << 14)
    usual = b64decode(HEADS["png"])
    images.require_small([HEADS["png"]])
    apples = usual[:-12] + b"\0\0\0\0CgBI\0\0\0\0" + usual[-12:]
    with pytest.raises(Refusal, match="must be a whole PNG"):
        images.require_small([b64encode(apples).decode()])


@pytest.mark.parametrize("parts", [["[img-0]"], ["[", "img-0]"], ["a [im", "g-0]"]])
def test_each_tag_counts_as_another_image_on_ollama(parts, monkeypatch):
    def fit(tags):
        texts = [{"type": "text", "text": text} for text in parts * tags]
        content = [{"type": "image_url", "image_url": URL}, *texts]
        body = {"model": "m", "messages": [{"role": "user", "content": content}]}
        call = minimal.parse("POST", "/v1/chat/completions", [], json.dumps(body).encode())
        return for_server(call, Model("m", "0" * 64, "ollama"))

    monkeypatch.undo()
    assert fit(63)
    with pytest.raises(Refusal, match="fewer or smaller"):
        fit(64)


def test_small_pngs_count_towards_that_together(monkeypatch):
    monkeypatch.setattr(images, "MAX_INFLATED", 1 << 21)
    small = png_holding(zlib.compress(bytes(1 << 20)), 1 << 20)
    images.require_small([small])
    with pytest.raises(Refusal, match="2 MiB of data"):
        images.require_small([small] * 3)


def test_each_scan_of_a_jpeg_counts(monkeypatch):
    monkeypatch.setattr(images, "MAX_SCANNED", 20 * IN_BLOCKS)
    ten, one = (b64encode(JPEG + b"\xff\xda\0\x08\1" * count).decode() for count in (10, 1))
    images.require_small([ten, ten])
    with pytest.raises(Refusal, match="JPEG scans"):
        images.require_small([ten, ten, one])


def test_a_video_after_a_jpeg_has_no_scans(monkeypatch):
    monkeypatch.setattr(images, "MAX_SCANNED", IN_BLOCKS)
    video = random.Random(1).randbytes(1 << 20)
    assert video.count(b"\xff\xda") > 1
    images.require_small([b64encode(JPEG + video).decode()])


@pytest.mark.parametrize("between", [",", "=", " ", "-"])
def test_nothing_can_follow_an_image_unmeasured(between):
    with pytest.raises(Refusal, match="in base64"):
        images.require_small([f"data:image/png;base64,{HEADS['png']}{between}{HEADS['png']}"])


@pytest.mark.parametrize("tag", [r'"\u005bimg-0]"', r'"[i\u006Dg-0]"', '["img-0"]'])
def test_a_tag_counts_however_a_calls_arguments_write_it(tag):
    call = {"function": {"name": "f", "arguments": f'{{"a":{tag}}}'}}
    assert images.repeats_on_ollama(json.dumps(call).encode()) == 1


def test_a_document_is_not_taken_for_an_image():
    source = {"type": "base64", "media_type": "text/plain", "data": "aGk="}
    for path, part in {
        "/v1/messages": {"type": "document", "source": source},
        "/v1/chat/completions": {"type": "file", "file": {"file_data": "aGk="}},
    }.items():
        call = minimal.parse("POST", path, [], json.dumps({"model": "m", **turn(part)}).encode())
        assert b"aGk=" in for_server(call, Model("m", "0" * 64, "llama.cpp")).body
        padded = call.changed(messages=[*call.document["messages"], {"content": "a" * 2000}])
        assert b"aGk=" not in for_server(padded, Model("m", "0" * 64, "ollama")).trial.body


def turn(part):
    return {"messages": [{"role": "user", "content": [part]}]}


URL = f"data:image/png;base64,{HEADS['png']}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": HEADS["png"]}


@pytest.mark.parametrize(
    ("server", "path", "body"),
    [
        ("llama.cpp", "/v1/chat/completions", turn({"type": "image_url", "image_url": URL})),
        (
            "llama.cpp",
            "/v1/chat/completions",
            turn({"type": "input_audio", "input_audio": {"data": HEADS["png"], "format": "wav"}}),
        ),
        ("llama.cpp", "/v1/messages", turn({"type": "image", "source": SOURCE})),
        ("ollama", "/api/generate", {"prompt": "a", "images": [HEADS["png"]]}),
    ],
)
def test_a_request_is_refused_wherever_it_holds_the_image(server, path, body, monkeypatch):
    call = minimal.parse("POST", path, [], json.dumps({"model": "m", **body}).encode())
    assert for_server(call, Model("m", "0" * 64, server))
    monkeypatch.setattr(images, "MAX_PIXELS", PIXELS - 1)
    with pytest.raises(Refusal) as caught:
        for_server(call, Model("m", "0" * 64, server))
    assert (caught.value.status, caught.value.code) == (413, "too_much_work")
