"""Whether a verified machine is a SecretVM that runs a given compose file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from underseal_core.attestation.machine import (
    Machine,
    Measurements,
    SnpMeasurements,
    TdxMeasurements,
)
from underseal_core.errors import Check, VerificationError
from underseal_core.workload.secretvm import measure
from underseal_core.workload.secretvm.images import (
    Image,
    SnpImage,
    TdxImage,
    describe,
    is_production,
)

Result = Literal["authentic_match", "authentic_mismatch", "not_authentic"]

_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|body|pre)\b", re.IGNORECASE)
_ESCAPES = {b"&lt;": b"<", b"&gt;": b">", b"&#39;": b"'", b"&#34;": b'"', b"&amp;": b"&"}


@dataclass(frozen=True, slots=True)
class Match:
    result: Result
    image: Image | None = None  # Known only from a match: images can share boot measurements.
    app_id: bytes = b""  # Set only if the measurements prove it, which on SEV-SNP they never do.


def match(
    machine: Machine, images: Iterable[Image], compose_sha256: str, app_id: bytes = b""
) -> Match:
    return match_measurements(machine.measurements, images, compose_sha256, app_id)


def match_measurements(
    measured: Measurements, images: Iterable[Image], compose_sha256: str, app_id: bytes = b""
) -> Match:
    """As `match`, for measurements that need not be verified. The result then proves nothing."""
    # Should a registry list one image as both kinds, it counts as a dev image.
    images = sorted(images, key=is_production)
    if isinstance(measured, TdxMeasurements):
        rows = [row for row in images if isinstance(row, TdxImage) and _booted(measured, row)]
        for row in rows:
            if measure.rtmr3(row, compose_sha256, app_id) == measured.rtmr3:
                return Match("authentic_match", row, app_id)
        return Match("authentic_mismatch" if rows else "not_authentic")

    entries = [entry for entry in images if isinstance(entry, SnpImage)]
    for entry in entries:
        if measured.launch_digest in measure.launch_digests(entry, compose_sha256):
            return Match("authentic_match", entry)
    # One digest covers image and compose file, so only the hints tell the two failures apart.
    named = any(_named(measured, entry) for entry in entries)
    return Match("authentic_mismatch" if named else "not_authentic")


def require(
    machine: Machine, images: Iterable[Image], compose_sha256: str, app_id: bytes, check: Check
) -> Image:
    return accept(match(machine, images, compose_sha256, app_id), check)


def accept(found: Match, check: Check) -> Image:
    """Returns the production image of a match, or raises."""
    if found.result == "not_authentic":
        raise VerificationError(check, "the VM booted no known SecretVM image (not_authentic)")
    if found.image is None:
        raise VerificationError(
            check, "the VM's measurements are not of this compose file (authentic_mismatch)"
        )
    if not is_production(found.image):
        raise VerificationError(
            check, f"the VM runs a dev image ({describe(found.image)}), which admits SSH logins"
        )
    return found.image


def compose_candidates(body: bytes) -> tuple[bytes, ...]:
    """What `/docker-compose` may mean: its very bytes, or the file inside its HTML page."""
    _, opened, rest = body.partition(b"<pre>")
    text, closed, _ = rest.partition(b"</pre>")
    # Otherwise a file could show a reader one thing and hide what was measured in a comment.
    if not (_PAGE.match(body) and opened and closed):
        return (body,)
    # The page ends the file with a zero-width space. Undoing `&amp;` last unescapes just once.
    text = text.removesuffix(b"&#8203;" if text.endswith(b";") else "\u200b".encode())
    for escaped, plain in _ESCAPES.items():
        text = text.replace(escaped, plain)
    return body, text


def _booted(measured: TdxMeasurements, row: TdxImage) -> bool:
    boot = (measured.mrtd, measured.rtmr0, measured.rtmr1, measured.rtmr2)
    return boot == (row.mrtd, row.rtmr0, row.rtmr1, row.rtmr2)


def _named(measured: SnpMeasurements, entry: SnpImage) -> bool:
    kind, version = f"{entry.vm_type}-".encode(), entry.artifacts_ver.encode()
    return measured.family_id.startswith(kind) and measured.image_id.rstrip(b"#\0") == version
