"""Our client and gateway through stock nginx, configured as docs/relay.md says, with TLS."""

import asyncio
import re
import ssl
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from aiohttp import web

import underseal
from support import service, wire
from support.service import CHAT, chat
from underseal_core.ohttp import media
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_gateway.request.endpoint import Endpoint
from underseal_sandbox import Sandbox
from underseal_sandbox.ports import reserved

PAGE = Path(__file__).parents[2] / "docs/relay.md"
RELAY, GATEWAY = wire.identity(), wire.identity("other")


@contextmanager
def nginx(folder, gateway_url, authority=GATEWAY.authority):
    with reserved() as port, nginx_at(port, folder, gateway_url, authority):
        yield f"https://127.0.0.1:{port}"


@contextmanager
def nginx_at(port, folder, gateway_url, authority):
    """Only addresses and paths differ from the page."""
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    text = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    for old, new in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "location = /a ": "location = /node-1 ",
        "https://a.example": gateway_url,
        "/etc/ssl/certs/ca-certificates.crt": "gateways.crt",
        "http {": "http {" + temporary,
    }.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (folder / "nginx.conf").write_text(text)
    (folder / "relay.crt").write_bytes(RELAY.certificate)
    (folder / "relay.key").write_bytes(RELAY.key)
    (folder / "gateways.crt").write_bytes(authority)
    directives = f"daemon off; pid {folder}/pid;"
    command = ["/usr/sbin/nginx", "-e", "stderr", "-c", folder / "nginx.conf", "-g", directives]
    with subprocess.Popen(command) as process:
        try:
            service.wait_until(lambda: (folder / "pid").exists() or process.poll() is not None)
            assert process.poll() is None
            yield
        finally:
            process.terminate()


class Scene:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.heads = []
        self._endpoint = service.on_loop(sandbox, Endpoint, sandbox.parties["node-1"])

    async def handle(self, request):
        self.heads.append({name.lower(): value for name, value in request.headers.items()})
        return await self._endpoint.handle(request)


@pytest.fixture
def scene(tmp_path):
    with Sandbox() as sandbox:
        scene = Scene(sandbox)
        with (
            service.serving(sandbox, scene.handle, tls=GATEWAY.server) as scene.gateway,
            nginx(tmp_path, scene.gateway.url) as scene.url,
            httpx.Client(verify=RELAY.client, trust_env=False) as scene.plain,
            underseal.Client(
                service.edited_service(sandbox, relay=scene.url), tls=RELAY.client
            ) as scene.client,
        ):
            yield scene


@pytest.mark.parametrize("size", [5, 3 << 20])
def test_a_prompt_is_answered(scene, size):
    response = scene.client.post(CHAT, json=chat("a" * size))
    assert response.json()["choices"][0]["message"]["content"].endswith(": " + "a" * size)
    assert scene.heads[-1]["incremental"] == "?1"


@pytest.mark.parametrize("whole", [True, False])
def test_a_stream_arrives_as_it_comes_and_a_cut_raises(scene, whole):
    heard = threading.Event()

    async def model(request):
        response = await service.begin_stream(request)
        await response.write(service.event("first"))
        await wire.until(heard.is_set)
        if not whole:
            raise asyncio.CancelledError
        await response.write_eof(service.event("second") + service.DONE)
        return response

    with (
        service.scripted_model(scene.sandbox, model),
        scene.client.stream("POST", CHAT, json=chat(stream=True)) as response,
    ):
        lines = response.iter_lines()
        assert "first" in next(lines)
        heard.set()
        if whole:
            assert "second" in "".join(lines)
        else:
            with pytest.raises(underseal.Error):
                list(lines)


def test_nothing_of_the_client_reaches_the_gateway(scene):
    url = f"{scene.url}/node-1"
    marks = {"cookie": "mark", "x-forwarded-for": "mark", "incremental": "mark"}
    kind = {"content-type": media.REQUEST}
    stale = scene.plain.post(url, headers=marks | kind, content=b"\xee" * 99)
    assert stale.json()["type"] == media.KEY_PROBLEM
    own = {"host": scene.gateway.url.removeprefix("https://"), "connection": "close"}
    assert scene.heads == [{**own, **kind, "content-length": "99"}]

    scene.plain.post(url, headers={"content-type": f"{media.REQUEST}; a=mark"}, content=b"1")
    assert scene.plain.get(url, headers=marks).headers["content-type"] == media.KEYS
    assert "mark" not in str(scene.heads)
    for path in ("/node-1?mark", "/healthz", GATEWAY_PATH):
        assert scene.plain.get(scene.url + path).status_code == 404
    assert len(scene.heads) == 3


@pytest.mark.parametrize(("status", "passed"), [(415, 502), (429, 502), (503, 503)])
def test_a_host_cannot_speak_for_the_relay(scene, monkeypatch, status, passed):
    fields = ("proxy-status", "set-cookie", "alt-svc", "link", "nel")

    async def host(_, request):
        await request.read()
        return web.Response(status=status, headers=dict.fromkeys(fields, "mark"))

    monkeypatch.setattr(Endpoint, "handle", host)
    kind = {"content-type": media.REQUEST}
    response = scene.plain.post(f"{scene.url}/node-1", headers=kind, content=b"1")
    assert response.status_code == passed
    assert "mark" not in response.headers.values()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_device_is_given_nothing_to_resume_with(scene, version):
    tls = ssl.create_default_context(cadata=RELAY.authority.decode())
    tls.maximum_version = version
    with httpx.Client(verify=tls, trust_env=False) as http:
        stream = http.get(scene.url).extensions["network_stream"]
        session = stream.get_extra_info("ssl_object").session
    assert (session.has_ticket, session.id) == (False, b"")


def test_the_gateways_certificate_is_checked(scene, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), scene.gateway.url, RELAY.authority) as url:
        assert scene.plain.get(f"{url}/node-1").status_code == 502
    assert not scene.heads
