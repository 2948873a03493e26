"""The relay behind its shipped HTTP/2 front: the real HAProxy, with the shipped file."""

import asyncio
import json
import shutil
import signal
import ssl
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import h11
import pytest
import yaml
from aiohttp import web
from playwright.async_api import async_playwright

import underseal
from support import service, wire
from support.data import ROOT
from support.operations import PROGRAMS, listening, replaced
from support.wire import CHUNKED, answer, ask, chunk, connect, request
from underseal_core.ohttp import media
from underseal_net import server
from underseal_relay import rate
from underseal_relay.config import RelayConfig
from underseal_relay.relay import running
from underseal_sandbox.ports import reserved

SHIPPED = ROOT / "compose/relay/haproxy.cfg"
STREAM = f"Content-Type: {media.CHUNKED_REQUEST}"
STREAM_HEAD = answer(200, f"Content-Type: {media.CHUNKED_RESPONSE}", CHUNKED)
TLS = wire.identity().client


def certify(folder, identity):
    (folder / "relay.crt").write_bytes(identity.certificate)
    (folder / "relay.key").write_bytes(identity.key)


def front(folder, port, relay_url, connections=2048):
    certify(folder, wire.identity())
    changes = {
        "/etc/underseal": folder,
        ":::8443": f"::ffff:127.0.0.1:{port}",
        "gt 2048": f"gt {connections}",
    }
    (folder / "haproxy.cfg").write_text(replaced(SHIPPED.read_text(), changes))
    command = [PROGRAMS.parent / "sbin/haproxy", "-W", "-db", "-f", "haproxy.cfg"]
    (libraries,) = PROGRAMS.parent.glob("lib/*-linux-gnu")
    environment = {
        "RELAY_ADDRESS": relay_url.removeprefix("http://"),
        "OPENSSL_CONF": str(SHIPPED.with_name("openssl.cnf")),
        "LD_LIBRARY_PATH": str(libraries),
    }
    return listening(command, folder, port, **environment)


@asynccontextmanager
async def fronted(folder, connections=2048, **options):
    async with wire.origin() as gateway:
        nodes, proxies = {"a": gateway.url}, ("127.0.0.1",)
        config = RelayConfig(1, nodes, "127.0.0.1:0", trusted_proxies=proxies, **options)
        async with running(config) as relay:
            with reserved() as port, front(folder, port, relay.url, connections) as process:
                url = f"https://127.0.0.1:{port}"
                yield SimpleNamespace(url=url, port=port, gateway=gateway, process=process)
                for end in gateway.ends:
                    end.close()


async def begin(scene, **options):
    client = await connect(scene.url, request("POST /a", STREAM, body=b"sealed"), TLS, **options)
    gateway = await (await scene.gateway.accept()).message()
    gateway.send(STREAM_HEAD + chunk(b"first"))
    assert await (await client.head()).piece() == b"first"
    return client, gateway


@pytest.mark.parametrize("name", ["haproxy.cfg", "openssl.cnf"])
def test_the_fleet_has_the_same_front(name):
    assert (ROOT / "compose/kubernetes" / name).read_text() == SHIPPED.with_name(name).read_text()


def test_no_setup_keeps_its_output():
    """With no `log` line, HAProxy still writes a client's address to stderr when it stalls."""
    stack = yaml.safe_load(SHIPPED.with_name("compose.yaml").read_text())
    assert stack["services"]["front"]["logging"] == {"driver": "none"}
    stack = yaml.safe_load((ROOT / "compose/publisher/compose.yaml").read_text())
    assert stack["services"]["limit"]["logging"] == {"driver": "none"}
    fleet = yaml.safe_load_all((ROOT / "compose/kubernetes/relay.yaml").read_text())
    (pod,) = [each["spec"]["template"]["spec"] for each in fleet if each["kind"] == "Deployment"]
    (command,) = [each["command"] for each in pod["containers"] if each["name"] == "front"]
    assert command[2].endswith(" >/dev/null 2>&1")


def test_a_verified_prompt_passes(sandbox, tmp_path, port):
    with front(tmp_path, port, sandbox.plan.url("relay")):
        file = service.edited_service(sandbox, relay=f"https://127.0.0.1:{port}")
        with underseal.Client(file, tls=TLS) as client:
            response = client.post(service.CHAT, json=service.chat(text := "a" * (3 << 20)))
    assert response.json()["choices"][0]["message"]["content"].endswith(text)


PAGE = """async ([url, type]) => {
    const ask = () => fetch(url, {method: "POST", body: "sealed", credentials: "omit",
                                  headers: {"content-type": type, incremental: "?1"}});
    const readers = await Promise.all(Array.from({length: 10}, async () => (await ask()).body.getReader()));
    window.hangUp = () => Promise.all(readers.map((reader) => reader.cancel()));
    return Promise.all(readers.map(async (reader) => new TextDecoder().decode((await reader.read()).value)));
}"""  # noqa: E501


async def test_a_page_of_another_origin_runs_ten_streams_at_once(tmp_path):
    async def blank(_):
        return web.Response(content_type="text/html")

    async def serve_one():
        end = await (await scene.gateway.accept()).message()
        assert {name for name, _ in end.fields} == {
            *("host", "content-type", "incremental", "content-length")
        }
        end.send(STREAM_HEAD + chunk(b"first"))  # No answer ever ends.
        return end

    async with (
        fronted(tmp_path) as scene,
        server.serve(blank, "127.0.0.1:0", drain_time=0) as host,
        async_playwright() as playwright,
    ):
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--ignore-certificate-errors"]
        )
        await (page := await browser.new_page()).goto(host.url)
        reading = page.evaluate(PAGE, [f"{scene.url}/a", media.CHUNKED_REQUEST])
        pieces, *ends = await asyncio.gather(reading, *(serve_one() for _ in range(10)))
        assert pieces == ["first"] * 10
        await page.evaluate("hangUp()")
        assert [await end.closed() for end in ends] == [b""] * 10
        await browser.close()


async def test_the_relay_limits_by_the_true_address(tmp_path, monkeypatch):
    monkeypatch.setattr(rate, "KEY_SECONDS", 1e12)
    async with fronted(tmp_path, rate=0.001) as scene:
        statuses = []
        for source, claim in (("2", "1"), ("2", "2"), ("3", "1")):
            data = request("GET /b", f"X-Forwarded-For: 192.0.2.{claim}")
            statuses.append(
                (await ask(scene.url, data, tls=TLS, source=f"127.0.0.{source}")).status
            )
    assert statuses == [404, 429, 404]


async def test_one_address_cannot_take_every_connection(tmp_path):
    async with fronted(tmp_path, connections=2) as scene:
        held = [await begin(scene, source="127.0.0.2") for _ in range(2)]
        with pytest.raises((ConnectionError, ssl.SSLError)):
            await connect(scene.url, request("GET /b"), TLS, source="127.0.0.2")
        assert (await ask(scene.url, request("GET /b"), tls=TLS, source="127.0.0.3")).status == 404
        for client, gateway in held:
            gateway.send(chunk(b"last") + chunk(b""))
            assert await client.body() == b"last"


async def test_no_fault_puts_an_address_in_its_output_or_files(tmp_path, port):
    source = {"source": "127.0.0.77"}
    async with fronted(tmp_path) as scene:
        client, gateway = await begin(scene, **source)
        gateway.close()
        with pytest.raises((h11.RemoteProtocolError, ConnectionError)):
            await client.body()
        await (await connect(scene.url, b"not TLS\r\n\r\n", **source)).closed()
    (down := tmp_path / "down").mkdir()
    with reserved() as other, front(down, other, f"http://127.0.0.1:{port}"):
        end = await ask(f"https://127.0.0.1:{other}", request("GET /a"), tls=TLS, **source)
    assert (end.status, end.headers["access-control-allow-origin"]) == (503, "*")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"0.0.77" in p.read_bytes()]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_a_device_is_given_nothing_to_resume_with(tmp_path, version):
    tls = ssl.create_default_context(cadata=wire.identity().authority.decode())
    tls.maximum_version = version
    async with fronted(tmp_path) as scene:
        end = await (await connect(scene.url, request("GET /b"), tls)).message()
        session = end.writer.get_extra_info("ssl_object").session
    assert (session.has_ticket, session.id) == (False, b"")
    assert "alt-svc" not in end.headers  # HTTP/3 would follow a device from address to address.


async def test_a_new_certificate_cuts_no_stream(tmp_path):
    async with fronted(tmp_path) as scene:
        client, gateway = await begin(scene)
        certify(tmp_path, other := wire.identity("other"))
        scene.process.send_signal(signal.SIGHUP)
        end = None
        async with asyncio.timeout(30):
            while end is None:
                await asyncio.sleep(0.05)
                with suppress(ssl.SSLError, ConnectionError):
                    end = await ask(scene.url, request("GET /b"), tls=other.client)
        assert json.loads(end.content)["code"] == "unknown_node"
        gateway.send(chunk(b"last") + chunk(b""))
        assert await client.body() == b"last"
