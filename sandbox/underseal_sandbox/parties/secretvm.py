"""A simulated SecretVM as the network sees it: its attest server, and TLS before its model."""

import base64
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256
from typing import Self

from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from underseal_core.errors import NetworkError, Refusal
from underseal_core.protocol.constants import MAX_SEALED_REQUEST
from underseal_core.schema import to_json
from underseal_net import server
from underseal_net.remote.secretvm import Binding
from underseal_net.upstream.pool import Pool
from underseal_sandbox.hardware import Factory, Vm
from underseal_sandbox.hardware.authority import Identity

_OF_ONE_HOP = {"connection", "content-length", "expect", "host", "keep-alive", "transfer-encoding"}


class SimulatedSecretVm:
    """Serves a VM's attest server and, given `model_url`, TLS in front of that model."""

    # Known while it runs.
    api_url: str
    attest_url: str
    attest_port: int

    def __init__(
        self,
        vm: Vm,
        factory: Factory,
        *,
        model_url: str | None,
        gpu: bool = True,
        good_gpu: bool = True,
        binding: Binding = "spki",
    ) -> None:
        self.vm = vm
        self.gpu = gpu
        self.good_gpu = good_gpu
        self._factory = factory
        self._binding = binding
        self._model = Pool(model_url) if model_url else None
        self._listeners: list[server.Listener] = []
        self.reboot()

    @asynccontextmanager
    async def running(
        self, api_listen: str | socket.socket | None, attest_listen: str | socket.socket
    ) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:

            async def listen(handler: server.Handler, at: str | socket.socket) -> server.Listener:
                serving = server.serve(handler, at, self.tls, drain_time=0)
                listener = await stack.enter_async_context(serving)
                self._listeners.append(listener)
                stack.callback(self._listeners.remove, listener)
                return listener

            attest = await listen(self.attest, attest_listen)
            self.attest_url, self.attest_port = attest.url, attest.port
            if self._model is not None and api_listen is not None:
                stack.callback(self._model.close)
                self.api_url = (await listen(self.forward, api_listen)).url
            yield self

    def reboot(self, vm: Vm | None = None, *, same_key: bool = False) -> None:
        """Cuts every connection and makes a new quote, of `vm` if one is given."""
        self.vm = vm = vm or self.vm
        if not same_key:
            self._key = ec.generate_private_key(ec.SECP256R1())
        self.renew_certificate()
        for listener in self._listeners:
            for connection in list(listener.active):
                connection.drop()

        spki = self._key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        bound = spki if self._binding == "spki" else self.certificate
        nonce = secrets.token_bytes(32) if self.gpu else bytes(32)
        self.quote = vm.quote(sha256(bound).digest() + nonce)
        cpu = self.quote.hex().encode() if vm.platform == "tdx" else base64.b64encode(self.quote)
        self.documents = {
            "/cpu": cpu + b"\n",
            "/docker-compose": vm.compose,
        }
        if self.gpu:
            self.documents["/gpu"] = self._factory.gpu_document(nonce, good=self.good_gpu)
        if vm.app_id:
            self.documents["/info"] = to_json({"dstack_app_id": vm.app_id.hex()})

    def renew_certificate(self) -> None:
        """Renews the certificate, with the same key and quote. Idle connections end, to show it."""
        identity = Identity(f"simulated SecretVM {secrets.token_hex(8)}", self._key)
        self.certificate = identity.der
        self.tls = server.tls_context(
            identity.pem,
            self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        )
        for listener in self._listeners:
            listener.tls = self.tls
            for connection in list(listener.idle):
                connection.drop()

    async def attest(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method != "GET":
            return web.Response(status=405)
        document = self.documents.get(request.path.removeprefix("/.well-known"))
        if document is None:
            return web.json_response({"error": "not available", "details": ""}, status=404)
        return web.Response(body=document, content_type="text/plain")

    async def forward(self, request: web.BaseRequest) -> web.StreamResponse:
        assert self._model is not None
        fields = [item for item in request.headers.items() if item[0].lower() not in _OF_ONE_HOP]
        body = await server.Body(request, MAX_SEALED_REQUEST).read_all()
        try:
            answer = await self._model.request(request.method, request.raw_path, fields, body)
        except NetworkError:
            raise Refusal(502, "bad_gateway", "the model server did not answer") from None
        with answer:
            headers = {name: v for name, v in answer.headers.items() if name not in _OF_ONE_HOP}
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            try:
                while piece := await answer.read():
                    await response.write(piece)
            except NetworkError:
                server.abort(request)
        return response
