"""dstack's guest agent, which serves quotes and GPU evidence as JSON on a Unix socket."""

import asyncio
from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from underseal_core.attestation.untrusted import excerpt, parsing
from underseal_core.errors import FormatError, TooLarge
from underseal_core.protocol.gateway_config import DSTACK_SOCKET
from underseal_core.schema import from_json, to_json
from underseal_gateway.evidence.providers.base import MissingGrant, QuoteError
from underseal_net.fetch import Unanswered
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_net.upstream.pool import Pool

T = TypeVar("T")

MAX_ANSWER = 2 << 20  # The largest, the evidence of eight GPUs in hex, is about 200 KB.
QUOTE_TIME = 18  # The agent itself gives up after 15 seconds in its queue.
GPU_TIME = 310  # It gives NVIDIA's tool 300.

_ORIGIN = "http://dstack"
_JSON = (("content-type", "application/json"),)
_GPU_FORMAT = "nvidia-nvattest-collect-evidence-json-v1"


class _Quoted(Struct):
    quote: str
    event_log: str


class _Bundle(Struct):
    format: str
    evidence: str


class _Bundles(Struct):
    bundles: list[_Bundle]


class _Gpu(Struct):
    arch: str
    evidence: str
    certificate: str


class _Refusal(Struct):
    error: str


_Gpus = Annotated[list[_Gpu], Meta(min_length=1)]


class DstackAgent:
    def __init__(self, socket: Path = Path(DSTACK_SOCKET)) -> None:
        self._socket = socket

    def quote(self, report_data: bytes) -> bytes:
        answer = asyncio.run(self._get_quote(report_data))
        with parsing("dstack's quote"):
            return bytes.fromhex(answer.quote)

    async def event_log(self) -> str:
        """Returns the log of what the VM has measured. It comes only beside a quote."""
        return (await self._get_quote(bytes(64))).event_log

    async def gpu_document(self, nonce: bytes) -> bytes:
        """Has every GPU sign the nonce, and returns their evidence in the form that NRAS takes."""
        answer = await self._call("/v1/AttestGpu", {"nonce": nonce.hex()}, _Bundles, GPU_TIME)
        if [bundle.format for bundle in answer.bundles] != [_GPU_FORMAT]:
            raise QuoteError(f"dstack's GPU evidence is not one bundle of {_GPU_FORMAT}")
        what = "dstack's GPU evidence"
        with parsing(what):
            listing = bytes.fromhex(answer.bundles[0].evidence)
        gpus: list[_Gpu] = from_json(listing, _Gpus, what)
        reports = [{"evidence": gpu.evidence, "certificate": gpu.certificate} for gpu in gpus]
        return to_json({"nonce": nonce.hex(), "arch": gpus[0].arch, "evidence_list": reports})

    async def _get_quote(self, report_data: bytes) -> _Quoted:
        return await self._call(
            "/GetQuote", {"report_data": report_data.hex()}, _Quoted, QUOTE_TIME
        )

    async def _call(self, path: str, request: dict[str, str], kind: type[T], seconds: float) -> T:
        if not self._socket.is_socket():
            raise MissingGrant(
                f"{self._socket} is not a socket", f'volumes: ["{DSTACK_SOCKET}:{DSTACK_SOCKET}"]'
            )
        pool = Pool(_ORIGIN, unix_socket=self._socket)  # One to a call, as the loops differ.
        try:
            answer = await PoolFetcher(through=pool).fetch(
                _ORIGIN + path,
                limit=MAX_ANSWER,
                seconds=seconds,
                headers=_JSON,
                body=to_json(request),
            )
        except Unanswered as error:
            raise QuoteError(f"dstack did not answer {path} ({error.reason})") from None
        except TooLarge:
            raise QuoteError(f"dstack's answer to {path} is over {MAX_ANSWER:,} bytes") from None
        finally:
            pool.close()
        if answer.status != 200:
            reason = _reason(answer.status, answer.body)
            raise QuoteError(f"dstack answered {path} with status {answer.status}: {reason}")
        return from_json(answer.body, kind, f"dstack's answer to {path}")


def _reason(status: int, body: bytes) -> str:
    if status == 404:
        return "this OS image is too old to have that call"
    try:
        return excerpt(from_json(body, _Refusal, "the refusal").error)
    except FormatError:
        return "it gave no reason"
