"""A stand-in for dstack's guest agent: its Unix socket, and the calls that a gateway makes."""

import json
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from hashlib import sha384
from pathlib import Path
from typing import Any, Self

from aiohttp import web

from underseal_sandbox.hardware.dstack import DstackVm

_EVENT_TYPE = 0x08000001


class SimulatedAgent:
    """Answers for `vm`. `quote` stands for the hardware, if that is not the VM's own."""

    socket: Path  # Known while it runs.

    def __init__(
        self,
        vm: DstackVm,
        *,
        quote: Callable[[bytes], bytes] | None = None,
        gpus: int = 1,
        good_gpu: bool = True,
    ) -> None:
        self.vm = vm
        self._quote = quote or vm.quote
        self._gpus = gpus
        self._good_gpu = good_gpu

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        # A socket's path has about 100 bytes at most, so it cannot be in a folder of the user's.
        with tempfile.TemporaryDirectory(prefix="underseal-") as folder:
            self.socket = Path(folder, "dstack.sock")
            runner = web.ServerRunner(web.Server(self.handle, access_log=None), shutdown_timeout=1)
            await runner.setup()
            try:
                await web.UnixSite(runner, self.socket).start()
                yield self
            finally:
                await runner.cleanup()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        calls = {
            "/GetQuote": self.get_quote,
            "/v0/GetQuote": self.get_quote,
            "/v1/AttestGpu": self.attest_gpu,
        }
        if request.path not in calls:
            return web.json_response({"error": "Service not found"}, status=404)
        try:
            if request.content_type != "application/json":
                raise ValueError("the request is not JSON")
            return web.json_response(calls[request.path](await request.json()))
        except (ValueError, TypeError, AttributeError) as error:
            return web.json_response({"error": str(error)}, status=400)

    def get_quote(self, request: dict[str, str]) -> dict[str, Any]:
        report_data = bytes.fromhex(request.get("report_data", "")).ljust(64, b"\0")
        if len(report_data) > 64:
            raise ValueError("Report data is too long")
        # The simulated firmware's registers replay from nothing, so one entry stands for its log.
        log = [_entry(0, "", b"", sha384(b"simulated firmware").digest())]
        for event in self.vm.events:
            measured = b":".join(
                (_EVENT_TYPE.to_bytes(4, "little"), event.name.encode(), event.payload)
            )
            log.append(_entry(3, event.name, event.payload, sha384(measured).digest()))
        return {
            "quote": self._quote(report_data).hex(),
            "event_log": json.dumps(log),
            "report_data": report_data.hex(),
            "vm_config": json.dumps({"os_image_hash": self.vm.image.os_image_hash}),
        }

    def attest_gpu(self, request: dict[str, str]) -> dict[str, Any]:
        nonce = bytes.fromhex(request.get("nonce", ""))
        if len(nonce) != 32:
            raise ValueError("the nonce must be exactly 32 bytes")
        if not self._gpus:
            raise ValueError("nvattest found no GPU")
        read = json.loads(
            self.vm.factory.gpu_document(nonce, count=self._gpus, good=self._good_gpu)
        )
        common = {"version": "1.0", "arch": read["arch"], "nonce": nonce.hex()}
        bundle = {
            "vendor": "nvidia",
            "format": "nvidia-nvattest-collect-evidence-json-v1",
            "evidence": json.dumps([common | gpu for gpu in read["evidence_list"]]).encode().hex(),
        }
        return {"bundles": [bundle]}


def _entry(register: int, name: str, payload: bytes, digest: bytes) -> dict[str, object]:
    return {
        "imr": register,
        "event_type": _EVENT_TYPE if register == 3 else 0x8000000B,
        "digest": digest.hex(),
        "event": name,
        "event_payload": payload.hex(),
    }
