import asyncio
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
import trustme
from typer.testing import CliRunner

from support.publishing import fetched, metrics
from support.tokens import add_account, new_publisher
from underseal_core.errors import ConfigError, FormatError, Refusal, StateError
from underseal_core.protocol.token_keys import MIN_LIFETIME, check_succession
from underseal_core.tokens import batch, headers, type2
from underseal_publisher.issuer import cli, keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.keys import rotate
from underseal_publisher.issuer.server import issuing
from underseal_publisher.issuer.signer import BlindSigner, generate
from underseal_publisher.log.folder import PublicFolder

QUOTA = 10
DAY = 86400


@pytest.fixture
def publisher(tmp_path):
    return new_publisher(tmp_path / "publisher")


@pytest.fixture
async def service(publisher):
    live = rotate(publisher, int(time.time()) - 3 * MIN_LIFETIME)
    api_key = add_account(publisher, "app", QUOTA)

    async def post(body, kind=batch.REQUEST_TYPE, authorization=f"Bearer {api_key}"):
        fields = {"Content-Type": kind, "Authorization": authorization}
        async with http.post(f"{listener.url}/token-request", data=body, headers=fields) as answer:
            return answer.status, await answer.read(), answer.headers

    def left():
        with Accounts(keys.folder(publisher)) as accounts:
            return accounts.list(0)[0].left

    def begin(count, key=live.keys[0]):
        pending = [type2.begin(key, live.challenge) for _ in range(count)]
        return pending, batch.encode_request([one.request for one in pending])

    async with issuing(publisher) as listener, aiohttp.ClientSession() as http:
        yield SimpleNamespace(
            url=listener.url,
            keys=live,
            api_key=api_key,
            http=http,
            post=post,
            left=left,
            begin=begin,
        )


async def test_the_directory_lists_the_manifests_keys(service, publisher):
    live = rotate(publisher)
    async with service.http.get(service.url + type2.DIRECTORY_PATH) as answer:
        assert answer.content_type == "application/private-token-issuer-directory"
        directory = await answer.json(content_type=None)
    uri = httpx.URL(str(answer.url)).join(directory["issuer-request-uri"])
    assert uri == f"{service.url}/token-request"
    assert directory["token-keys"] == [
        {"token-type": 2, "token-key": headers.to_base64(key.spki), "not-before": key.not_before}
        for key in live.keys
    ]


async def test_single_issuance(service):
    [pending], _ = service.begin(1)
    status, body, fields = await service.post(pending.request, type2.REQUEST_TYPE)
    assert (status, fields["Content-Type"]) == (200, "application/private-token-response")
    assert type2.verify(pending.finalize(service.keys.keys[0], body), service.keys)
    assert service.left() == QUOTA - 1


async def test_a_batch_gets_what_remains_of_the_quota_and_then_nothing(service):
    for wanted_status, granted in ((200, 7), (206, 3)):
        pending, request = service.begin(7)
        status, body, fields = await service.post(request)
        assert (status, fields["Content-Type"]) == (wanted_status, batch.RESPONSE_TYPE)
        signatures = batch.decode_response(body, 7)
        assert signatures[granted:] == [None] * (7 - granted)
        for one, signature in zip(pending, signatures[:granted], strict=False):
            assert type2.verify(one.finalize(service.keys.keys[0], signature), service.keys)
    status, body, _ = await service.post(service.begin(1)[1])
    assert (status, b"quota_exhausted" in body) == (429, True)


async def test_a_repeat_is_free_and_gives_nothing_new(service):
    _, request = service.begin(QUOTA + 2)
    first, second = await service.post(request), await service.post(request)
    assert first[:2] == second[:2]
    assert batch.decode_response(second[1], QUOTA + 2).count(None) == 2


def test_a_repeat_is_free_though_the_accounts_other_devices_came_between(tmp_path, monkeypatch):
    monkeypatch.setattr("underseal_publisher.issuer.accounts.REMEMBERED", 3)
    with Accounts(tmp_path) as accounts:
        ours, theirs = accounts.add("a", 100), accounts.add("b", 100)

        def left_after(api_key, *requests):
            for request in requests:
                assert accounts.charge(api_key, request, 10, 0) == 10
            return [account.left for account in accounts.list(0)]

        assert left_after(ours, b"lost", b"2", b"3") == [70, 100]
        assert left_after(theirs, b"lost", b"2", b"3", b"4") == [70, 60]
        assert left_after(ours, b"lost") == [70, 60]
        assert left_after(ours, b"4", b"lost") == [50, 60]


async def test_two_issuers_at_once_keep_to_one_quota(service, publisher):
    async def ask(url):
        fields = {"Content-Type": batch.REQUEST_TYPE, "Authorization": f"Bearer {service.api_key}"}
        body = service.begin(1)[1]
        async with service.http.post(f"{url}/token-request", data=body, headers=fields) as answer:
            return answer.status

    async with issuing(publisher) as other:
        statuses = await asyncio.gather(*map(ask, [service.url, other.url] * 12))
    assert Counter(statuses) == {200: QUOTA, 429: 24 - QUOTA}


async def test_one_account_holds_only_a_few_of_the_servers_places(service, publisher, monkeypatch):
    monkeypatch.setattr("underseal_publisher.issuer.server.MAX_IN_FLIGHT", 2, raising=False)
    _, request = service.begin(1)
    head = (
        f"POST /token-request HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {service.api_key}\r\n"
        f"Content-Type: {batch.REQUEST_TYPE}\r\nContent-Length: {len(request)}\r\n"
        "Expect: 100-continue\r\n\r\n"
    )

    async def offer():
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(service.url).port)
        stack.callback(writer.close)
        writer.write(head.encode())
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer

    with ExitStack() as stack:
        offers = [await offer() for _ in range(3)]
        assert [status for status, _, _ in offers] == [100, 100, 503]
        assert b"overloaded" in (await service.post(request))[1]
        other = f"Bearer {add_account(publisher, 'other', 1)}"
        assert (await service.post(request, authorization=other))[0] == 200
        _, reader, writer = offers[0]
        writer.write(bytes(len(request)))
        assert b" 422 " in await reader.readline()
        assert (await service.post(request))[0] == 200


async def test_hanging_up_frees_nothing_until_the_signing_ends(service, monkeypatch):
    monkeypatch.setattr("underseal_publisher.issuer.server.MAX_IN_FLIGHT", 1)
    begun, may_end, sign = threading.Event(), threading.Event(), BlindSigner.sign

    def held(signer, blinded):
        begun.set()
        may_end.wait(5)
        return sign(signer, blinded)

    monkeypatch.setattr(BlindSigner, "sign", held)
    _, request = service.begin(1)
    first = asyncio.create_task(service.post(request))
    assert await asyncio.to_thread(begun.wait, 30)
    first.cancel()
    await asyncio.sleep(0.1)  # The issuer sees the connection close.
    assert (await service.post(request))[0] == 503
    may_end.set()
    while (status := (await service.post(request))[0]) == 503:
        await asyncio.sleep(0.01)
    assert status == 200


async def test_bad_requests_cost_nothing(service):
    [pending], whole = service.begin(1)
    good = pending.request
    other_key = good[:2] + bytes([good[2] ^ 1]) + good[3:]
    too_big = good[:3] + b"\xff" * 256
    for body, kind, wanted in (
        (good[:-1], type2.REQUEST_TYPE, 422),
        (b"\0\1" + good[2:], type2.REQUEST_TYPE, 422),
        (other_key, type2.REQUEST_TYPE, 422),
        (too_big, type2.REQUEST_TYPE, 422),
        (good, "application/json", 415),
        (b"", batch.REQUEST_TYPE, 422),
        (whole + b"\0", batch.REQUEST_TYPE, 422),
        (batch.encode_request([good, b"\0\1" + good[2:]]), batch.REQUEST_TYPE, 422),
        (batch.encode_request([other_key, too_big]), batch.REQUEST_TYPE, 400),
        (batch.encode_request([good] * 129), batch.REQUEST_TYPE, 413),
    ):
        assert (await service.post(body, kind))[0] == wanted
    assert service.left() == QUOTA
    status, body, _ = await service.post(batch.encode_request([other_key, good, too_big]))
    assert (status, [bool(s) for s in batch.decode_response(body, 3)]) == (
        206,
        [False, True, False],
    )
    assert service.left() == QUOTA - 1


async def test_only_a_live_api_key_is_served(service, publisher):
    _, request = service.begin(1)
    for authorization in ("", "Bearer", "Bearer wrong", "Bearer é", f"Basic {service.api_key}"):
        status, _, fields = await service.post(request, authorization=authorization)
        assert (status, fields["WWW-Authenticate"]) == (401, "Bearer")
    assert (await service.post(request))[0] == 200
    with Accounts(keys.folder(publisher)) as accounts:
        accounts.revoke("app")
    assert (await service.post(request))[0] == 401


async def test_a_running_issuer_follows_rotations(service, publisher):
    first = service.keys.keys[0]
    rotate(publisher, first.not_before + MIN_LIFETIME)
    assert (await service.post(service.begin(1, first)[1]))[0] == 200
    for key in rotate(publisher).keys:
        assert (await service.post(service.begin(1, key)[1]))[0] == 200
    pending, request = service.begin(1, first)
    status, body, _ = await service.post(request)
    # A live key may share the last byte of its id with the retired one.
    if status != 400:
        with pytest.raises(FormatError):
            pending[0].finalize(first, batch.decode_response(body, 1)[0])


async def test_signing_leaves_the_loop_free(service, monkeypatch):
    threads, sign = set(), BlindSigner.sign
    monkeypatch.setattr(
        BlindSigner, "sign", lambda *a: threads.add(threading.get_ident()) or sign(*a)
    )
    assert (await service.post(service.begin(1)[1]))[0] == 200
    assert threading.get_ident() not in threads


async def test_a_wrong_or_missing_private_key_costs_no_quota(service, publisher, capsys):
    new, old = rotate(publisher).keys
    path, other = (keys.folder(publisher) / f"{key.id.hex()}.pem" for key in (new, old))
    for damage in (lambda: other.replace(path), lambda: path.write_text("rubbish"), path.unlink):
        damage()
        assert (await service.post(service.begin(1, new)[1]))[0] == 503
    assert (service.left(), capsys.readouterr().err) == (QUOTA, "issuer_state_unusable\n")


def test_rotation_keeps_two_keys_each_for_its_time(publisher):
    now = int(time.time()) - 3 * MIN_LIFETIME
    live = rotate(publisher, now)
    assert live.challenge == b"\x00\x02\x00\x0eissuer.example\x00\x00\x00"
    for _ in range(2):
        now = live.next_rotation
        with pytest.raises(ConfigError, match="cannot be replaced until"):
            rotate(publisher, now - 1)
        earlier, live = live, rotate(publisher, now)
        check_succession(earlier, live, now, since=now)
        assert (publisher.manifest().tokens, live.keys[1]) == (live, earlier.keys[0])
        # No client asks for the new key while a node that it accepts may not know of it.
        assert live.current(now + publisher.service().log.max_age) == earlier.keys[0]
    stored = {path.stem for path in keys.folder(publisher).glob("*.pem")}
    assert stored == {key.id.hex() for key in live.keys}


def test_rotation_passes_over_a_key_whose_id_ends_like_a_live_one(publisher, monkeypatch):
    live = rotate(publisher)
    [path] = keys.folder(publisher).glob("*.pem")
    clashing = [path.read_bytes()]
    monkeypatch.setattr(keys, "generate", lambda: clashing.pop() if clashing else generate())
    new, old = rotate(publisher, live.next_rotation).keys
    assert (clashing, new.id[-1] != old.id[-1]) == ([], True)


def test_rotation_needs_an_issuer_in_the_service_file(tmp_path):
    with pytest.raises(ConfigError, match="names no issuer"):
        rotate(new_publisher(tmp_path, issuer=None))


def test_a_quota_starts_afresh_each_period_and_never_when_the_clock_goes_back(tmp_path):
    with Accounts(tmp_path) as accounts:
        weekly, once = accounts.add("weekly", 5, days=7), accounts.add("once", 5)
        for api_key in (weekly, once):
            assert accounts.charge(api_key, b"a", 9, 70 * DAY) == 5
        for api_key, day in ((weekly, 76), (weekly, 69), (once, 7000)):
            with pytest.raises(Refusal, match="quota"):
                accounts.charge(api_key, b"b", 1, day * DAY)
        assert accounts.charge(weekly, b"b", 9, 77 * DAY) == 5


def test_a_faulty_signature_is_not_released(monkeypatch):
    signer = BlindSigner(generate())
    monkeypatch.setattr(signer._key, "_decrypt_to_bytes", lambda _: bytes(255) + b"\7")
    with pytest.raises(StateError, match="wrong result"):
        signer.sign(bytes(255) + b"\2")


def run(publisher, *arguments):
    result = CliRunner().invoke(
        cli.app, [*arguments, "--dir", str(publisher.directory)], catch_exceptions=False
    )
    assert result.exit_code == 0
    return result.stdout


def test_account_commands(publisher):
    api_key = run(publisher, "add", "app", "--quota", "1000", "--days", "30").strip()
    run(publisher, "add", "it's;", "--quota", "5")
    with Accounts(keys.folder(publisher)) as accounts:
        accounts.charge(api_key, b"", 32, int(time.time()) + DAY)
    run(publisher, "set-quota", "app", "--quota", "2000")
    run(publisher, "revoke", "it's;")
    assert run(publisher, "list") == (
        "app\t1,968 of 2,000 left, afresh every 30 days\nit's;\t5 of 5 left, revoked\n"
    )
    run(publisher, "add", "it's;", "--quota", "6")
    assert run(publisher, "list").endswith("it's;\t6 of 6 left\n")
    for arguments, why in (
        (("add", "app", "--quota", "1"), "exists"),
        (("add", "a\x1b[0m", "--quota", "1"), "printable"),
        (("add", "b", "--quota", "-1"), "between"),
        (("add", "b", "--quota", "9" * 30), "between"),
        (("add", "b", "--quota", "1", "--days", "0"), "period"),
        (("revoke", "nobody"), "no account"),
    ):
        with pytest.raises(ConfigError, match=why):
            run(publisher, *arguments)
    for path in keys.folder(publisher).iterdir():
        assert api_key[-20:].encode() not in path.read_bytes()
        assert path.stat().st_mode & 0o077 == 0


def command(publisher):
    program = "from underseal_publisher.__main__ import main; main()"
    return [sys.executable, "-c", program, "issuer", "--dir", publisher.directory]


def test_the_command_serves_tls_logs_nothing_and_its_charges_survive_kill_9(publisher, tmp_path):
    assert "is in force from" in run(publisher, "rotate")
    live, api_key = publisher.manifest().tokens, add_account(publisher, "app", QUOTA)
    authority, trust, pem = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tmp_path / "tls"
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    options = ["--listen", "127.0.0.1:0", "--tls-certificate", pem, "--tls-key", pem]
    with subprocess.Popen(
        command(publisher) + options, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            answer = httpx.post(
                process.stdout.readline().split()[-1] + "/token-request",
                content=type2.begin(live.keys[0], live.challenge).request,
                headers={"Content-Type": type2.REQUEST_TYPE, "Authorization": f"Bearer {api_key}"},
                verify=trust,
                trust_env=False,
                timeout=60,
            )
        finally:
            process.send_signal(signal.SIGKILL)
        assert (answer.status_code, process.stdout.read()) == (200, "")
    assert run(publisher, "list") == f"app\t{QUOTA - 1} of {QUOTA} left\n"


def test_it_does_not_start_without_constant_time_arithmetic(publisher):
    rotate(publisher)
    result = subprocess.run(
        [*command(publisher), "--listen", "127.0.0.1:0"],
        env=os.environ | {"PYCRYPTODOME_INTEGER": "native"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, "constant-time" in result.stderr) == (2, True)


async def test_it_does_not_start_without_a_key(publisher):
    with pytest.raises(ConfigError, match="`issuer rotate` publishes the first"):
        async with issuing(publisher):
            pass


async def test_a_web_page_can_call_it(service):
    async with service.http.options(f"{service.url}/token-request") as preflight:
        assert preflight.status == 204
        assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
        assert preflight.headers["Access-Control-Max-Age"] == "7200"
    _, request = service.begin(1)
    for key, wanted in ((service.api_key, 200), ("wrong", 401)):
        status, _, fields = await service.post(request, authorization=f"Bearer {key}")
        assert (status, fields["Access-Control-Allow-Origin"]) == (wanted, "*")
        assert "Retry-After" in fields["Access-Control-Expose-Headers"]
        assert "Access-Control-Allow-Credentials" not in fields


def test_a_new_folder_does_not_start_a_second_set_of_books(publisher, tmp_path, monkeypatch):
    rotate(publisher)
    run(publisher, "add", "shop", "--quota", "1")
    usual = keys.folder(publisher)
    monkeypatch.setenv(keys.ENV_FOLDER, str(tmp_path / "moved"))
    with pytest.raises(ConfigError, match="move that folder's files"):
        keys.folder(publisher)
    usual.rename(tmp_path / "moved")
    assert "shop" in run(publisher, "list")


async def test_no_books_are_started_away_from_the_keys(publisher, tmp_path, monkeypatch):
    monkeypatch.setenv(keys.ENV_FOLDER, str(tmp_path / "issuer"))
    rotate(publisher)
    run(publisher, "add", "shop", "--quota", "1")
    monkeypatch.delenv(keys.ENV_FOLDER)
    for command in (["usage"], ["add", "shop", "--quota", "1"]):
        with pytest.raises(ConfigError, match="holds neither"):
            run(publisher, *command)
    with pytest.raises(ConfigError, match="holds neither"):
        await issuing(publisher).__aenter__()
    monkeypatch.setenv(keys.ENV_FOLDER, str(tmp_path / "issuer"))
    [key] = keys.folder(publisher).glob("*.pem")
    key.unlink()  # The accounts outlive a lost key.
    assert "shop" in run(publisher, "list")


async def test_it_needs_no_secret_of_the_log_and_reports_on_itself(
    publisher, tmp_path, port, monkeypatch
):
    monkeypatch.setenv(keys.ENV_FOLDER, str(tmp_path / "issuer"))
    monkeypatch.setattr("underseal_publisher.issuer.server.CHECK_INTERVAL", 0.01)
    live = rotate(publisher)
    shutil.rmtree(publisher.directory / "private")
    api_key = run(publisher, "add", "shop", "--quota", "1").strip()
    folder = PublicFolder(publisher.directory)
    async with (
        issuing(folder, metrics_listen=f"127.0.0.1:{port}", tls_expires=7) as listener,
        aiohttp.ClientSession(listener.url) as http,
    ):
        for key in (api_key, api_key, "wrong"):
            fields = {"Content-Type": type2.REQUEST_TYPE, "Authorization": f"Bearer {key}"}
            request = type2.begin(live.keys[0], live.challenge).request
            await (await http.post("/token-request", data=request, headers=fields)).read()
        assert {name: value for name, value in (await metrics(port)).items() if value} == {
            "issuer_ready": 1,
            "issuer_requests_total issued": 1,
            "issuer_requests_total quota_exhausted": 1,
            "issuer_requests_total unauthorized": 1,
            "issuer_tokens_total": 1,
            "issuer_certificate_expiry_timestamp_seconds": 7,
        }
        assert (await fetched(f"{listener.url}/metrics")).status_code == 404
        assert (await fetched(f"{listener.url}/healthz")).status_code == 200
        (publisher.log_directory / "checkpoint").write_text("damaged")
        while (await fetched(f"{listener.url}/healthz")).status_code != 503:
            await asyncio.sleep(0.01)
