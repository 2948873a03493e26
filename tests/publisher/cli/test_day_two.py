"""Commands on a running service: each shows its effect, and none does harm quietly."""

import asyncio
import json
import shlex
import shutil
import time
from functools import partial

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from support.compose import COMMIT
from support.containers import registry_csv
from support.publishing import add, create, fetched, metrics, revoke, served, size_in_force, until
from support.service import refresh_logs
from support.tlog import WITNESSES
from underseal._cli.main import app as client_app
from underseal_core import VERSION
from underseal_core.errors import ConfigError, StateError
from underseal_core.protocol.gateway_config import LogConfig
from underseal_core.protocol.manifest import Node
from underseal_core.schema import digest
from underseal_core.verify.witnesses import policy_of
from underseal_gateway.evidence.log import Log
from underseal_publisher.cli.main import app
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.log import edits, nodes, outside
from underseal_publisher.log.publisher import MayNotSign, Publisher
from underseal_publisher.log.server import running, serving
from underseal_sandbox import Sandbox
from underseal_sandbox.ports import reserved


def run(publisher, line):
    words = [*shlex.split(line), "--dir", str(publisher.directory)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(publisher):
    paths = (p for p in publisher.directory.rglob("*") if p.is_file() and p.suffix != ".lock")
    return {path: path.read_bytes() for path in paths}


def refused(publisher, line, why, kind=ConfigError):
    size = publisher.size()
    with pytest.raises(kind, match=why):
        run(publisher, line)
    assert publisher.size() == size


def copy_of(publisher, folder):
    return Publisher(shutil.copytree(publisher.directory, folder))


@pytest.fixture(scope="module")
def service():
    with Sandbox(nodes=2, relay_rate=0) as sandbox:
        sandbox.stop("log")  # The tests' commands are then all that writes to the folder.
        yield sandbox


@pytest.fixture
def publisher(service, tmp_path):
    """A publisher of its own for the running nodes, which never see what it publishes."""
    return copy_of(service.publisher, tmp_path / "publisher").claim()


@pytest.fixture
def renewal(publisher, tmp_path):
    """Renews the running release with a registry that has gained a newer OS image."""
    (release,) = publisher.manifest().releases
    (running,) = release.images
    newer = replace(running, artifacts_ver="v9.9.9", rtmr1="9" * 96)
    rows = registry_csv(running) + registry_csv(newer).partition("\n")[2]
    (tmp_path / "tdx.csv").write_text(rows)
    file = publisher.log_directory / "compose" / release.compose_sha256
    line = f"release {file} --name sandbox --commit {COMMIT} --registry {tmp_path}/tdx.csv"
    return line, f"--image-version {running.artifacts_ver}"


def test_a_renewal_that_drops_the_running_image_is_refused(publisher, renewal):
    line, as_before = renewal
    refused(publisher, line, "nodes node-1, node-2 would stop serving(?s:.*)--force")
    assert "node-1, node-2: will keep serving release sandbox" in run(
        publisher, f"{line} {as_before}"
    )
    assert "will STOP serving, as no release lists" in run(publisher, f"{line} --force")


def test_it_is_refused_too_when_no_node_can_be_asked(publisher, renewal, service, port):
    text = publisher.service_path.read_text()
    silent = text.replace(service.plan.url("relay"), f"http://127.0.0.1:{port}")
    publisher.service_path.write_text(silent)
    line, as_before = renewal
    refused(publisher, line, "sure of 0 of its 2 machines")
    assert "not heard from, but not affected" in run(publisher, f"{line} {as_before}")
    # A withdrawal is never held up by a guess.
    add(publisher, "next")
    assert "not heard from, and may stop" in run(publisher, "revoke sandbox")


def test_a_dry_run_shows_the_effect_and_writes_nothing(publisher, renewal):
    text = publisher.service_path.read_text()
    publisher.service_path.write_text(f'issuer = "https://issuer.example"\n{text}')
    before = contents(publisher)
    for line, effect in (
        (" ".join(renewal), "~ release sandbox"),
        ("revoke sandbox", "node-1, node-2: will STOP serving"),
        ("node remove node-2", "node node-2: will STOP serving, as its machine is not on"),
        (f"node add node-3 {'3' * 32}", "node node-3: not heard from"),
        ("issuer rotate", "+ token key"),
        ("cosign", ""),
        ("recover", "node node-1 has seen 2"),
    ):
        output = run(publisher, f"{line} --dry-run")
        assert effect in output
        assert output.endswith("nothing was changed.\n")
        assert contents(publisher) == before


def test_a_revocation_before_the_nodes_have_moved_needs_force(publisher):
    add(publisher, "next")
    refused(publisher, "revoke sandbox", "sure of 0 of its 2 machines")
    assert "will keep serving" in run(publisher, "revoke next")
    add(publisher, "third")
    assert "will STOP serving" in run(publisher, "revoke sandbox --force")


def test_the_last_release_is_revoked_at_once_even_by_a_digest_in_capitals(publisher):
    (sha256,) = publisher.manifest().compose_digests()
    assert "will STOP serving" in run(publisher, f"revoke {sha256.upper()}")
    assert not publisher.manifest().releases


def test_the_roster_cannot_quietly_lose_its_serving_nodes(publisher):
    first = publisher.manifest().nodes[0]
    typo = f"node add {first.name} {first.hardware_id} --model stand-im"
    refused(publisher, typo, "node node-1 would stop serving")
    run(publisher, "node remove node-1")
    refused(publisher, "node remove node-2", "sure of 0 of its 1 machines, and clients need 1")


def test_every_command_warns_of_a_release_that_ends(publisher, renewal):
    line, warning = " ".join(renewal), "warning: release sandbox expires in 13 days"
    assert "warning: release" not in run(publisher, f"{line} --days 15")
    run(publisher, f"{line} --days 14")
    release = replace(publisher.manifest().releases[0], expires=int(time.time()) + 13 * 86400 + 99)
    publisher.update(partial(edits.add_release, release))
    for line in ("show", "cosign", "node remove node-2", "recover --assume-newest"):
        assert warning in run(publisher, line)


def test_a_restore_is_caught_up_from_a_nodes_copy(tmp_path):
    with Sandbox(relay_rate=0) as sandbox:
        first = sandbox.publisher
        bad = add(first, "bad").releases[-1]
        restored = copy_of(first, tmp_path / "restored")
        snapshot = copy_of(first, tmp_path / "snapshot").claim()  # As a whole disk comes back.
        revoke(first, "bad")
        add(first, "lost")
        first.update(partial(edits.add_nodes, [Node("new", "1" * 32)]))
        refresh_logs(sandbox)
        sandbox.stop("log")

        for each in (restored, snapshot):
            before = served(each)
            for line in ("cosign", "serve --listen 127.0.0.1:0", f"node add other {'2' * 32}"):
                refused(each, line, "node node-1 has shown a checkpoint of size 6", MayNotSign)
            assert served(each) == before
        before, rehearsed = contents(restored), run(restored, "recover --dry-run")
        assert contents(restored) == before
        output, newest = run(restored, "recover"), (first.manifest(), served(first).text)
    assert output.startswith(rehearsed.partition("This was a dry run")[0])
    assert "- release bad" in rehearsed
    assert "no copy has compose/" in output
    assert (size_in_force(restored), restored.manifest(), served(restored).text) == (6, *newest)
    with pytest.raises(ConfigError, match="never comes back"):
        restored.update(partial(edits.add_release, bad))
    # It remembers what it was shown, now that nothing answers.
    for line in ("cosign", "recover --assume-newest"):
        refused(snapshot, line, "has shown", MayNotSign)


def relaying(monkeypatch, change):
    """Changes the nodes' answers to challenges, as a relay can: their key is public."""
    unpack = nodes.parcel.unpack
    monkeypatch.setattr(nodes.parcel, "unpack", lambda *a: (change(unpack(*a)[0]), {}))


def test_a_relay_cannot_confirm_an_old_backup(tmp_path, monkeypatch):
    with Sandbox(relay_rate=0) as sandbox:
        add(sandbox.publisher, "bad")
        refresh_logs(sandbox)
        backup = copy_of(sandbox.publisher, tmp_path / "backup")
        old = outside.look(backup).nodes["node-1"].evidence.log
        revoke(sandbox.publisher, "bad")
        refresh_logs(sandbox)
        sandbox.stop("log")
        relaying(monkeypatch, lambda evidence: replace(evidence, log=old))
        refused(backup, "recover", "nothing confirms", StateError)


@pytest.mark.parametrize("part", ["statement", "signature", "machine", "release", "boot"])
def test_only_the_attested_key_of_a_listed_node_confirms(publisher, monkeypatch, part):
    def unsigned(evidence):
        raw = bytearray(evidence.quote.raw)
        raw[640] ^= 1  # In a TDX quote's signature.
        return replace(evidence, quote=replace(evidence.quote, raw=bytes(raw)))

    run(publisher, "recover --dry-run")
    manifest = publisher.manifest()
    if part == "statement":
        relaying(monkeypatch, lambda each: replace(each, statement=each.statement + b" "))
    elif part == "signature":
        relaying(monkeypatch, unsigned)
    else:
        moved = replace(manifest.nodes[0], hardware_id=manifest.nodes[1].hardware_id)
        (release,) = manifest.releases
        with_logins = tuple(replace(image, vm_type="dev") for image in release.images)
        change = {
            "machine": {"nodes": (moved, manifest.nodes[1])},
            "release": {"releases": ()},
            "boot": {"releases": (replace(release, images=with_logins),)},
        }[part]
        monkeypatch.setattr(Publisher, "manifest", lambda _: replace(manifest, **change))
    refused(publisher, "recover", "nothing confirms", StateError)


def test_nodes_that_do_not_follow_the_log_confirm_nothing(publisher):
    add(publisher, "unseen")
    refused(publisher, "recover", "nothing confirms", StateError)


@pytest.fixture
def alone(tmp_path, port):
    """A log with a built-in witness and nothing else, and its backup from before a revocation."""
    publisher = create(tmp_path / "log", relay=f"http://127.0.0.1:{port}")
    add(publisher, "bad")
    shutil.copytree(publisher.directory, tmp_path / "backup")
    revoke(publisher, "bad")
    shutil.copytree(publisher.log_directory, tmp_path / "mirror")
    return publisher


@pytest.mark.parametrize("how", ["in its place", "over it", "private/ alone"])
def test_a_restored_folder_signs_nothing_with_nobody_to_ask(alone, tmp_path, how):
    part = "private" if how == "private/ alone" else ""
    if how != "over it":
        shutil.rmtree(alone.directory / part)
    shutil.copytree(tmp_path / "backup" / part, alone.directory / part, dirs_exist_ok=True)
    before = served(alone)
    for line in ("serve --listen 127.0.0.1:0", "cosign --force", f"node add n {'1' * 32} --force"):
        refused(alone, line, "run `recover`", StateError)
    assert served(alone) == before

    with pytest.raises(StateError, match="nothing confirms"):
        run(alone, f"recover --from {tmp_path}/mirror")  # It may lag too.
    refused(alone, "cosign", "run `recover`", MayNotSign)
    run(alone, "recover --assume-newest")
    assert (size_in_force(alone), alone.manifest().releases) == (3, ())
    add(alone, "good")


def test_a_copy_that_lies_is_not_taken_in(alone, tmp_path):
    backup, bundle = Publisher(tmp_path / "backup"), tmp_path / "mirror/tile/entries/000.p/3"
    refused(backup, f"recover --from {tmp_path}/none", "shows no checkpoint of this log")
    bundle.write_bytes(bundle.read_bytes()[:-5] + b"true}")
    for dry in ("--dry-run", ""):
        line = f"recover --from {tmp_path}/mirror --assume-newest {dry}"
        refused(backup, line, "has shown", MayNotSign)
    run(backup, f"recover --from {tmp_path}/mirror --from {alone.directory} --assume-newest")
    assert served(backup).text == served(alone).text


async def test_serve_stops_signing_once_another_copy_is_ahead(tmp_path, port, capsys):
    async def health():
        return (await fetched(f"{listener.url}/healthz")).status_code

    publisher = create(tmp_path / "first", max_age=2, log_url=f"http://127.0.0.1:{port}")
    other = copy_of(publisher, tmp_path / "other").claim()
    add(other, "one")
    async with running(publisher, "127.0.0.1:0") as listener:
        assert await health() == 200
        async with serving(other.log_directory, f"127.0.0.1:{port}"):
            await until(lambda: "not_signing" in capsys.readouterr().err)
        assert await health() == 503
    assert outside.look(publisher, 0).views == {}
    refused(publisher, "cosign", "has shown", MayNotSign)


async def test_a_standby_mirrors_the_log_and_signs_only_once_it_is_told_to(tmp_path, port):
    async def reaches(size):
        await until(lambda: standby.served_size() == size)
        await gateway.refresh()
        return [release.name for release in gateway.manifest.releases]

    address = f"127.0.0.1:{port}"
    with reserved() as relay, reserved() as private:
        urls = {"log_url": f"http://{address}", "relay": f"http://127.0.0.1:{relay}"}
        first = create(tmp_path / "first", max_age=2, **urls)
        standby = copy_of(first, tmp_path / "standby")
        async with running(standby, "127.0.0.1:0", f"127.0.0.1:{private}", standby=True) as second:
            gateway = Log(LogConfig(urls["log_url"], first.vkey, (second.url,)))
            async with serving(first.log_directory, address):
                await asyncio.to_thread(add, first, "bad")
                await asyncio.to_thread(add, first, "good")
                await asyncio.to_thread(revoke, first, "bad")
                await until(lambda: standby.served_size() == 4)
            assert await reaches(4) == ["good"]
            assert served(standby) == served(first)
            assert standby.compose(digest(b"bad")) == b"bad"
            assert (await metrics(private))["log_state standing_by"] == 1
            assert (await fetched(f"{second.url}/metrics")).status_code == 404
            refused(standby, "revoke good", "run `recover`", MayNotSign)

            run(standby, "recover --assume-newest")
            renewed = served(standby)
            await until(lambda: served(standby) != renewed)
            add(standby, "next")
            assert await reaches(5) == ["good", "next"]
            while (found := await metrics(private))["log_entries"] < 5:
                await asyncio.sleep(0.05)
    assert (found["log_state cosigned_by_all"], found["log_witnesses_failing"]) == (1, 0)
    assert found["log_release_expiry_timestamp_seconds"] == standby.manifest().releases[0].expires
    assert found["log_checkpoint_expiry_timestamp_seconds"] > 0


def edit(publisher, old, new):
    text = publisher.service_path.read_text()
    assert old in text
    publisher.service_path.write_text(text.replace(old, new))


def test_an_edited_quorum_of_one_in_three_is_not_taken(publisher):
    edit(publisher, "group witnesses 2", "group witnesses 1")
    refused(publisher, "cosign", "the quorum is no majority")
    # It holds up no revocation, which is judged by the rules that apps have.
    assert "is not in use: the quorum is no majority" in run(publisher, "node remove node-2")
    assert policy_of(publisher.trust()).groups["witnesses"].threshold == 2
    assert "warning: in " in run(publisher, "cosign --force")
    assert "warning" not in run(publisher, "cosign")


def test_witnesses_that_apps_rely_on_are_not_dropped(publisher):
    policy = publisher.service().log.policy
    old, new = next(iter(policy_of(publisher.trust()).witnesses.values())), WITNESSES["a"]
    edit(publisher, old.key.vkey, new.verifier.vkey)
    assert publisher.refused_edit() == []
    second = list(policy_of(publisher.trust()).witnesses.values())[1]
    edit(publisher, second.key.vkey, WITNESSES["b"].verifier.vkey)
    refused(publisher, "cosign", "every app with the earlier service file would stop")
    assert publisher.trust().policy == policy


def test_version_and_completion():
    assert CliRunner().invoke(app, ["--version"]).output == f"underseal-publisher {VERSION}\n"
    asked = {
        "_UNDERSEAL_PUBLISHER_COMPLETE": "complete_bash",
        "COMP_WORDS": "underseal-publisher rec",
        "COMP_CWORD": "1",
    }
    assert CliRunner().invoke(app, prog_name="underseal-publisher", env=asked).output == "recover\n"


def test_usage_is_json_by_the_day(alone):
    with Accounts(keys.folder(alone)) as accounts:
        api_key, _ = accounts.add("shop", 10, days=1), accounts.add("idle", 5)
        for request, second in ((b"a", 5), (b"a", 6), (b"b", 86399), (b"c", 31 * 86400)):
            accounts.charge(api_key, request, 7, second)
    january, february = {"date": "1970-01-01", "tokens": 10}, {"date": "1970-02-01", "tokens": 7}
    idle = {"name": "idle", "quota": 5, "days": None, "left": 5, "revoked": False, "usage": []}
    shop = {"name": "shop", "quota": 10, "days": 1, "left": 10, "revoked": False}
    for option, usage in (("", [january, february]), ("--month 1970-02", [february])):
        found = json.loads(run(alone, f"issuer usage {option}"))
        assert found == {"version": 1, "accounts": [idle, shop | {"usage": usage}]}


def test_verify_warns_of_a_release_that_ends(sandbox):
    release = replace(sandbox.publisher.manifest().releases[0], expires=int(time.time()) + 999)
    sandbox.publisher.update(partial(edits.add_release, release))
    refresh_logs(sandbox)
    result = CliRunner().invoke(client_app, ["verify", "--service", str(sandbox.service)])
    assert result.exit_code == 0
    assert "warning: release sandbox expires in under 2 days" in result.output
