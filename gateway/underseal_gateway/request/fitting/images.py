"""Bounds the pixels of a request's images. A few kilobytes can decode to gigabytes.

llama.cpp and Ollama go by a file's first bytes, whatever its type is said to be, and take memory
for the size that its header states. vLLM has a bound of its own.
"""

import binascii
import re
import struct
import zlib
from collections.abc import Sequence

from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code

MAX_PIXELS = 1 << 27  # About 400 MB once decoded.
LEAST_PIXELS = 1 << 21  # What each counts as: a server scales every image up to its model's size.
MAX_SEGMENTS = 1 << 14  # Those read in all of a request's images.
MAX_INFLATED = 1 << 29  # Bytes. llama.cpp inflates all of a PNG's data, whatever its header says.
MAX_SCANNED = 8 * MAX_PIXELS  # Each scan of a JPEG, however short, goes over all its pixels.

_PIECE = 1 << 13
_MOST_INFLATION = 1032  # Of DEFLATE.
_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_is_audio = re.compile(rb"RIFF....WAVE|ID3|fLaC|\xff[\xe0-\xfe]", re.DOTALL).match
_BLOCK = 32  # A JPEG is decoded in whole blocks, of up to this many pixels a side.
# Ollama reads an image again for each tag such as `[img-0]`. One can be split between two texts,
# or lie in a call's arguments: with escapes, or as a string in a list, which a template may print.
_ollama_tags = re.compile(
    rb'\[(?:(?:\\?")?img-|(?:i|im|img)?"[,}\]])|\\\\u00(?:5[bB]|69|6[dD]|67|2[dD])'
).finditer
# A scan's header, whose length fits its 1 to 4 components. Other data seldom has this by chance.
_scans = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)").finditer
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_OTHERS = {0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}  # All that may come before a frame.


class _Sizes:
    """Reads headers. One that is cut raises `struct.error`, and another format `ValueError`."""

    def __init__(self, may_overflow: bool) -> None:
        self._segments = iter(range(MAX_SEGMENTS))
        self._may_overflow = may_overflow
        self._room = MAX_INFLATED
        self._scanned = 0

    def _inflate(self, png: bytes) -> None:
        """Counts what the data inflates to, and keeps none of it."""
        at, stream = 8, zlib.decompressobj()
        for _ in self._segments:
            length, name = struct.unpack_from(">I4s", png, at)
            if name == b"IEND":
                return
            if name == b"CgBI":  # Apple's variant, whose data llama.cpp inflates in another way.
                break
            for start in range(0, length if name == b"IDAT" else 0, _PIECE):
                piece = png[at + 8 + start : at + 8 + min(start + _PIECE, length)]
                if stream.eof or not piece:
                    break
                self._room -= len(stream.decompress(piece))
                if self._room < 0:
                    raise _too_much(f"{MAX_INFLATED >> 20} MiB of data")
            at += 12 + length
        raise ValueError

    def pixels(self, data: bytes) -> int:
        if data.startswith(_PNG):
            if self._may_overflow:
                self._inflate(data)
            return _area(">II", data, 16)
        if data.startswith((b"GIF87a", b"GIF89a")):
            return _area("<HH", data, 6)
        if data.startswith(b"\xff\xd8"):
            pixels = self._jpeg(data)
            self._scanned += pixels * sum(1 for _ in _scans(data))
            if self._scanned > MAX_SCANNED:
                raise _too_much(f"{MAX_SCANNED:,} pixels in their JPEG scans")
            return pixels
        if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            return self._webp(data)
        if _is_audio(data):
            return 0
        raise ValueError

    def _jpeg(self, data: bytes) -> int:
        at = 2
        for _ in self._segments:
            start, marker, length = struct.unpack_from(">BBH", data, at)
            if start != 0xFF:
                break
            if marker in _JPEG_FRAMES:
                height, width = struct.unpack_from(">HH", data, at + 5)
                return int((height + -height % _BLOCK) * (width + -width % _BLOCK))
            if marker != 0xFF and marker not in _JPEG_OTHERS:
                break
            at += 1 if marker == 0xFF else 2 + length
        raise ValueError

    def _webp(self, data: bytes) -> int:
        """A picture can be larger than the canvas that comes before it, so both count."""
        at, canvas = 12, 0
        for _ in self._segments:
            name, length = struct.unpack_from("<4sI", data, at)
            if name == b"VP8 ":
                width, height = struct.unpack_from("<HH", data, at + 14)
                return max(canvas, int((width & 0x3FFF) * (height & 0x3FFF)))
            if name == b"VP8L":
                (bits,) = struct.unpack_from("<I", data, at + 9)
                return max(canvas, int(((bits & 0x3FFF) + 1) * ((bits >> 14 & 0x3FFF) + 1)))
            if name == b"VP8X":
                sides = struct.unpack_from("3s3s", data, at + 12)
                width, height = (int.from_bytes(side, "little") + 1 for side in sides)
                canvas = max(canvas, width * height)
            at += 8 + length + length % 2
        raise ValueError


def _area(layout: str, data: bytes, at: int) -> int:
    width, height = struct.unpack_from(layout, data, at)
    return int(width * height)


def _decoded(text: str) -> bytes:
    """Takes line breaks and any padding, but nothing on which two decoders could differ."""
    digits = text.replace("\n", "").replace("\r", "").rstrip("=")
    return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)


def _too_much(what: str) -> Refusal:
    message = f"the images have over {what}; send fewer or smaller ones"
    return Refusal(413, Code.TOO_MUCH_WORK, message)


def repeats_on_ollama(body: bytes) -> int:
    return sum(1 for _ in _ollama_tags(body))


def require_small(media: Sequence[str], repeats: int = 0) -> None:
    """Takes each data URL or bare base64 of a request. Each repeat counts as the largest."""
    sizes, pixels = _Sizes(sum(map(len, media)) * _MOST_INFLATION > MAX_INFLATED), []
    for url in media:
        try:
            text = url.partition(",")[2] if url.startswith("data:") else url
            pixels.append(max(sizes.pixels(_decoded(text)), LEAST_PIXELS))
        except (ValueError, struct.error, zlib.error):
            message = "an image must be a whole PNG, JPEG, GIF or WebP file, in base64"
            raise Refusal(400, "invalid_field", message) from None
        if sum(pixels) + repeats * max(pixels) > MAX_PIXELS:
            raise _too_much(f"{MAX_PIXELS:,} pixels, counting at least {LEAST_PIXELS:,} for each")
