"""Reads and writes multipart/form-data (RFC 7578), as the audio routes take it."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from underseal_core.errors import Refusal
from underseal_core.minimal.table import rules
from underseal_core.minimal.table.spellings import Usual
from underseal_core.ohttp import media

MAX_PARTS = 256
MAX_PART_HEAD = 2048
_SCALAR = re.compile(r"true|false|-?(?:0|[1-9]\d{0,18})(?:\.\d+)?(?:[eE][+-]?\d{1,3})?", re.A)
# The standard library's parser is for mail: it runs any codec that a parameter names.
_PARAMETER = re.compile(r';\s*([\w*-]+)=(?:"((?:[^"\\]|\\.)*)"|([^;\s]*))', re.A)
_NOT_TEXT = (rules.Flag, rules.Number, rules.Integer, rules.Refuse, Usual)
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode

# Some servers go by the extension, so that much of a file's name is kept.
AUDIO_FORMATS = {
    "mp3": "audio/mpeg",
    "mp4": "video/mp4",
    "m4a": "audio/mp4",
    "mpeg": "audio/mpeg",
    "mpga": "audio/mpeg",
    "wav": "audio/wav",
    "webm": "audio/webm",
    "flac": "audio/flac",
    "ogg": "audio/ogg",
    "oga": "audio/ogg",
    "opus": "audio/opus",
    "aac": "audio/aac",
    "aiff": "audio/aiff",
}


class File(NamedTuple):
    content: memoryview
    extension: str | None


def _malformed(reason: str) -> Refusal:
    return Refusal(400, "invalid_form", f"the request is not valid multipart/form-data: {reason}")


def _parse_header(header: str) -> tuple[str, dict[str, str]]:
    found = _PARAMETER.findall(header)
    parameters = {name.lower(): quoted or bare for name, quoted, bare in found}
    return media.type_of(header), parameters


def read(content_type: str, body: bytes, table: rules.Rules) -> dict[str, Any]:
    """Reads a form into the shape of a JSON request, so that the same rules apply."""
    media_type, parameters = _parse_header(content_type[:MAX_PART_HEAD])
    boundary = parameters.get("boundary", "")
    if media_type != "multipart/form-data" or not boundary.isascii() or not boundary:
        raise _malformed("its Content-Type must say so and name the boundary")
    delimiter = b"\r\n--" + boundary.encode()
    start = -2 if body.startswith(delimiter[2:]) else body.find(delimiter)
    form: dict[str, Any] = {}
    for _ in range(MAX_PARTS + 1):
        if start == -1:
            raise _malformed("the closing boundary is missing")
        start += len(delimiter)
        if body.startswith(b"--", start):
            return form
        end = body.find(delimiter, start)
        if end != -1:
            _add_part(form, memoryview(body)[start:end], table)
        start = end
    raise Refusal(413, "too_large", f"the form has more than {MAX_PARTS} parts")


def _add_part(form: dict[str, Any], part: memoryview, table: rules.Rules) -> None:
    head, blank, _ = bytes(part[:MAX_PART_HEAD]).partition(b"\r\n\r\n")
    lines = (line.partition(":") for line in head.decode("latin-1").split("\r\n"))
    headers = {name.lower(): value.strip() for name, _, value in lines}
    _, disposition = _parse_header(headers.get("content-disposition", ""))
    name = disposition.get("name")
    if not blank or not name:
        raise _malformed("a part has no name")
    if headers.get("content-transfer-encoding", "binary").lower() not in ("binary", "8bit"):
        raise _malformed("a part has a transfer encoding")
    content = part[len(head) + 4 :]
    if name == "file":
        if name in form:
            raise _malformed("it has more than one `file`")
        file_name = disposition.get("filename*") or disposition.get("filename", "")
        form[name] = File(content, _extension(file_name, headers.get("content-type", "")))
        return
    try:
        value = str(content, "utf-8")
    except UnicodeDecodeError:
        raise _malformed("a part other than `file` is not UTF-8 text") from None
    if name + "[]" in table or name.endswith("[]"):
        form.setdefault(name.removesuffix("[]") + "[]", []).append(value)
    elif isinstance(table.get(name), _NOT_TEXT) and _SCALAR.fullmatch(value.lower()):
        form[name] = _decode(value.lower())
    else:
        form[name] = value


def _extension(file_name: str, content_type: str) -> str | None:
    extension = file_name.rpartition(".")[2].lower()
    if extension in AUDIO_FORMATS:
        return extension
    media_type = _parse_header(content_type)[0].replace("/x-", "/")
    return next((known for known, kind in AUDIO_FORMATS.items() if kind == media_type), None)


def write(form: Mapping[str, Any]) -> tuple[str, bytes]:
    """Writes a form in the same way for every app, and returns its content type and body."""
    parts: list[tuple[bytes, bytes | memoryview]] = []
    for name, value in form.items():
        head = f'\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, File):
            suffix = f".{value.extension}" if value.extension else ""
            media_type = AUDIO_FORMATS.get(value.extension or "", "application/octet-stream")
            head += f'; filename="audio{suffix}"\r\nContent-Type: {media_type}'
            contents: list[bytes | memoryview] = [value.content]
        else:
            contents = [
                item.encode() if isinstance(item, str) else msgspec.json.encode(item)
                for item in (value if isinstance(value, list) else [value])
            ]
        parts += [(f"{head}\r\n\r\n".encode(), content) for content in contents]
    # Each HTTP library has a style of boundary. A digest is the same for all, and no content can
    # hold its own digest.
    digest = hashlib.sha256()
    for _, content in parts:
        digest.update(content)
    boundary = digest.hexdigest()
    opening = f"--{boundary}".encode()
    pieces = [piece for top, content in parts for piece in (opening, top, content, b"\r\n")]
    return f"multipart/form-data; boundary={boundary}", b"".join([*pieces, opening, b"--\r\n"])
