"""SecretVM's registries of images: a CSV file for TDX and a JSON file for SEV-SNP.

They are unsigned, so whoever supplies one decides what counts as a SecretVM.
"""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from underseal_core.attestation.untrusted import excerpt, failing_as
from underseal_core.errors import ConfigError
from underseal_core.schema import explain
from underseal_core.workload.secretvm.images import Image, SnpImage, TdxImage

_I = TypeVar("_I", TdxImage, SnpImage)

_HEX = re.compile(r"[0-9A-Fa-f]{64,}")
_COLUMNS = TdxImage.__struct_fields__


def parse(data: bytes, source: str) -> tuple[Image, ...]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{source}: not UTF-8 text; save it as UTF-8") from None
    with failing_as(lambda reason: ConfigError(f"{source}: not a SecretVM registry: {reason}")):
        is_json = text.lstrip().startswith(("[", "{"))
        images = tuple(_entries(text, source) if is_json else _rows(text, source))
    if not images:
        raise ConfigError(f"{source}: the registry lists no image")
    return images


def _rows(text: str, source: str) -> Iterator[Image]:
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    rows = (row for row in reader if "".join(row).strip())
    header = [name.strip().lower() for name in next(rows, _COLUMNS)]
    if wrong := [name for name in _COLUMNS if header.count(name) != 1]:
        raise ConfigError(
            f"{source}: line {reader.line_num}: the registry must start with a header that has "
            f"each of these columns once, separated by commas: {', '.join(wrong)}"
        )
    for row in rows:
        fields = dict(zip(header, row, strict=False))
        yield _image(fields, TdxImage, f"{source}: line {reader.line_num}")


def _entries(text: str, source: str) -> Iterator[Image]:
    for number, fields in enumerate(msgspec.json.decode(text, type=list[dict[str, Any]]), 1):
        place = f"{source}: entry {number}"
        # The CPU model is measured, and only this one's signature is known.
        if _tidy(fields.get("vcpu_type", "EPYC")) != "EPYC":
            raise ConfigError(f"{place}: only the vcpu_type EPYC is supported")
        yield _image(fields, SnpImage, place)


def _image(fields: dict[str, Any], kind: type[_I], place: str) -> _I:
    known = {
        name: _tidy(value)
        for name in kind.__struct_fields__
        if (value := fields.get(name)) is not None
    }
    try:
        return msgspec.convert(known, kind)
    except msgspec.ValidationError as error:
        problem = explain(error).replace("$.", "")
        raise ConfigError(f"{place}: {excerpt(problem)}") from None


def _tidy(value: object) -> object:
    if not isinstance(value, str):
        return value
    value = value.strip()
    return value.lower() if _HEX.fullmatch(value) else value
