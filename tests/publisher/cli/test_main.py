import json
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest

from support import dstack_image
from support.compose import (
    COMMIT,
    GATEWAY_IMAGE,
    REGISTRY,
    SERVER_IMAGE,
    backend_compose,
    digest,
    node_compose,
)
from support.data import ROOT
from underseal_core.errors import NetworkError, VerificationError
from underseal_core.node_file.check import plan_of
from underseal_core.protocol.manifest import Node
from underseal_core.verify import witnesses
from underseal_core.workload.secretvm.images import SnpImage, TdxImage
from underseal_publisher.__main__ import main
from underseal_publisher.cli import monitor as monitor_cli
from underseal_publisher.cli.console import say
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.ports import reserved

RELAY = "RELAY"  # A port of the test's own, where nothing answers.
INIT = f"init --origin log.test --relay {RELAY} --node a={'A' * 32} --node b"
COMPOSE = (
    "compose --service service.toml --log-url https://log.test --model m --server llama.cpp "
    f"--gateway-image {GATEWAY_IMAGE} --weights-sha256 {'0' * 64} --platform"
)
LOCAL = f"--server-image {SERVER_IMAGE} --weights-url https://models.test/m"
DSTACK = f"dstack-tdx --server-image {SERVER_IMAGE} --verity-root {'A' * 64}"
BACKEND = backend_compose().decode()
REGISTRIES = "--registry tdx.csv --registry sev.json"
RELEASE = f"release node.yaml --commit {COMMIT} {REGISTRIES} --name"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd, port):
    def run(line, status=0):
        line = line.replace(RELAY, f"http://127.0.0.1:{port}")
        monkeypatch.setattr(sys, "argv", ["underseal-publisher", *shlex.split(line)])
        with pytest.raises(SystemExit) as stopped:
            main()
        run.stdout, stderr = capfd.readouterr()
        output = run.stdout + stderr
        assert stopped.value.code == status, output
        return output

    monkeypatch.chdir(tmp_path)
    rows = [msgspec.structs.astuple(row) for row in REGISTRY if isinstance(row, TdxImage)]
    Path("tdx.csv").write_text("\n".join(map(",".join, [TdxImage.__struct_fields__, *rows])))
    sev = [msgspec.to_builtins(row) for row in REGISTRY if isinstance(row, SnpImage)]
    Path("sev.json").write_text(json.dumps(sev))
    return run


@contextmanager
def started(line, port):
    listen = f"--listen=127.0.0.1:{port}"
    command = [sys.executable, "-m", "underseal_publisher", *line.split(), listen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture
def ports():
    """They still refuse connections once their servers have gone."""
    with reserved() as first, reserved() as second:
        yield first, second


def write_compose(run, options):
    """As `> node.yaml` does, which leaves warnings out."""
    run(f"{COMPOSE} {options}")
    Path("node.yaml").write_text(run.stdout)


@pytest.mark.parametrize(
    ("more", "least"),
    [("--node c", 1), ("--node c --node d", 2), ("--node c --node d --min-nodes 1", 1)],
)
def test_init_keeps_the_choice_of_node_from_the_relay_when_two_are_to_spare(run, more, least):
    assert ("the relay can choose" in run(f"{INIT} {more}")) == (least == 1)
    assert f"min_nodes = {least}\n" in Path("service.toml").read_text()


def test_init_counts_each_node_once(run):
    assert "node b is named twice" in run(f"{INIT} --node b", 2)
    assert "node a is named twice" in run(f"{INIT} --node a", 2)
    assert not Path("private").exists()
    assert "warning" not in run(f"{INIT} --min-nodes 2 --dir enough")
    assert "warning: clients need 3 machines" in run(f"{INIT} --min-nodes 3 --dir few")
    assert "min_nodes is 1" in run(f"{INIT} --node c={'a' * 32} --dir two-machines")


def test_a_release_is_shown_with_what_it_runs(run):
    run(INIT)
    write_compose(run, f"scrt-tdx {LOCAL}")
    for output in (run(f"{RELEASE} v1"), run("show")):
        assert f"containers {GATEWAY_IMAGE}, {SERVER_IMAGE}," in output
        assert f"m (weights {'0' * 64})" in output
        assert f"claimed commit {COMMIT} (not checked)" in output


def test_a_dstack_release_from_the_image_to_the_monitor(run, ports):
    run(INIT)
    os_image_hash = dstack_image.unpack(Path("image"))
    Path("8cpu.json").write_text(json.dumps(dstack_image.REGISTERS))
    make = "dstack-registry 8cpu.json --image image --os-image-hash"
    assert "sha256sum.txt is not of the image" in run(f"{make} {'0' * 64}", 2)
    Path("dstack.json").write_text(run(f"{make} {os_image_hash.upper()}"))
    write_compose(run, f"{DSTACK} --gpu --tune ctx-size=8192")
    assert run("check-compose node.yaml") == f"{digest(Path('node.yaml').read_text())}\n"
    assert "no dstack image" in run(f"{RELEASE} v1", 2)
    released = run(f"{RELEASE} v1 --registry dstack.json")
    assert "on dstack 0.6.5 8cpu" in released
    assert "trust_operator" not in released

    with started("serve", ports[0]) as url:
        monitor = f"monitor --service service.toml --log {url} --registry"
        assert "(0.6.5 8cpu) is not in the registry" in run(f"{monitor} tdx.csv", 1)
        assert "ok: 2 entries" in run(f"{monitor} dstack.json")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (f"dstack-tdx {LOCAL}", "--verity-root, and no --weights-url"),
        (f"{DSTACK} --verity-root 12", "64 hex digits"),
        (f"{DSTACK} --tokens sqlite", "Use --tokens valkey"),
        (f"{DSTACK} --gpu --gpu-count 2", "--gpu-count is for SecretVM"),
        (f"{DSTACK} --keep-models node.yaml", "for another platform"),
        ("dstack-tdx --backend-url https://b.test", "on SecretVM alone"),
        ("scrt-tdx --backend-platform dstack-tdx", "on SecretVM alone"),
        (f"scrt-tdx {LOCAL} --verity-root {'1' * 64}", "is for dstack"),
    ],
)
def test_compose_refuses_an_option_of_the_other_platform(run, options, reason):
    run(INIT)
    Path("node.yaml").write_bytes(node_compose())
    assert reason in run(f"{COMPOSE} {options}", 2)


def test_release_says_that_secretvm_needs_trust_in_the_operator(run):
    run(INIT)
    write_compose(run, f"scrt-tdx {LOCAL}")
    assert "trust_operator=True (--trust-operator) to use it: SecretVM" in run(f"{RELEASE} v1")


def test_a_remote_backend_needs_its_machine_on_the_roster(run):
    run(INIT)
    Path("backend.yaml").write_text(BACKEND)
    given = "--backend-compose backend.yaml"
    write_compose(run, f"scrt-tdx {given} --backend-registry tdx.csv --backend-url https://b.test")
    assert "no node lists a backend's machine" in run(f"{RELEASE} v1 {given}")

    add, one, two = f"node add a {'a' * 32}", "1" * 32, "b" * 128
    both = f"node a on hardware {'a' * 32}, with backends on {one}, {two}\n"
    assert f"~ {both}" in run(f"{add} --backend {two.upper()} --backend {one} --backend {two}")
    assert both in run("show")
    assert "nothing changed" in run(f"{add} --backend {one} --backend {two}")
    assert "warning" not in run(f"{RELEASE} v1 {given}")
    assert "'12': a hardware id is" in run(f"{add} --backend 12", 2)
    assert "other hardware" in run(f"node add a {one} --backend {one}", 2)
    assert "may stop serving" in run(add, 2)
    assert f"~ node a on hardware {'a' * 32}\n" in run(f"{add} --force")


def test_a_release_of_an_unknown_kind_is_not_dropped_from_the_log(run):
    run(INIT)
    publisher = Publisher(Path())
    with publisher._ledger.locked() as tip:
        entry = b'{"version":1,"releases":[{"images":[{"new":1}],"workload":"later"}]}'
        publisher._ledger.append(publisher._signer, tip, entry, frozenset())
    assert "platform later, and this version knows only" in run(f"node add c {'c' * 32}", 1)


def test_tokens_in_the_file_and_keys_in_the_manifest_go_together(run):
    run(f"{INIT} --issuer https://issuer.test")
    write_compose(run, f"scrt-tdx {LOCAL} --tokens sqlite")
    assert "hint: `issuer rotate`" in run(f"{RELEASE} paid", 2)
    write_compose(run, f"scrt-tdx {LOCAL}")
    assert "warning" not in run(f"{RELEASE} free")
    warning = "warning: release free asks for no tokens"
    assert warning in run("issuer rotate")
    assert warning in run(f"{RELEASE} free")
    write_compose(run, f"scrt-tdx {LOCAL} --tune ctx-size=8192")
    assert "serve anyone for free\nhint: if you mean that" in run(f"{RELEASE} also-free", 2)
    write_compose(run, f"scrt-tdx {LOCAL} --tokens sqlite")
    assert "warning" not in run(f"{RELEASE} paid")


def test_a_further_model_keeps_the_files_tokens_and_mirrors(run):
    run(INIT)
    write_compose(run, f"scrt-tdx {LOCAL} --tokens sqlite --log-mirror https://mirror.test")
    more = f"{COMPOSE} scrt-tdx {LOCAL} --model other --keep-models node.yaml"
    config = plan_of(run(more).encode(), "new").config
    assert (bool(config.tokens.sqlite), config.log.mirrors) == (True, ("https://mirror.test",))
    assert plan_of(run(f"{more} --tokens valkey").encode(), "new").config.tokens.sqlite is None
    error = run(f"{COMPOSE} scrt-tdx {LOCAL} --model 'a b'", 2)
    assert "with no space" in error
    assert "[!-~]" not in error


def test_a_spent_store_on_each_node_is_refused_in_either_order(run):
    run(f"{INIT} --issuer https://issuer.test")
    run("issuer rotate")
    second, refusal = f"node add b {'b' * 32}", "with 2 nodes one token buys 2 answers"
    run(second)
    write_compose(run, f"scrt-tdx {LOCAL} --tokens sqlite")
    assert refusal in run(f"{RELEASE} alone", 2)
    run("node remove b")
    run(f"{RELEASE} alone")
    assert refusal in run(second, 2)
    assert [node.name for node in Publisher(Path()).manifest().nodes] == ["a"]

    # A log that already has the fault can still be repaired.
    more = (Node("b", "b" * 32), Node("c", "c" * 32))
    Publisher(Path()).update(lambda m: msgspec.structs.replace(m, nodes=m.nodes + more))
    run("node remove c")
    write_compose(run, f"scrt-tdx {LOCAL} --tokens valkey")
    run(f"{RELEASE} shared")
    run("revoke alone")
    run(f"node add c {'c' * 32}")


@pytest.mark.parametrize("option", ["--log-url", "--weights-url", "--backend-url"])
def test_a_loopback_address_gets_a_warning(run, option):
    run(INIT)
    Path("backend.yaml").write_text(BACKEND)
    backend = "--backend-compose backend.yaml" if option == "--backend-url" else ""
    model = f"{backend} --backend-registry tdx.csv" if backend else LOCAL
    warning = "warning: https://localhost:8090 is a loopback address"
    assert warning in run(f"{COMPOSE} scrt-tdx {model} {option} https://localhost:8090")
    written = run(f"{COMPOSE} scrt-tdx {model} {option} https://far.test")
    Path("node.yaml").write_text(written.replace("far.test", "localhost:8090"))
    assert warning in run("check-compose node.yaml")
    assert warning in run(f"{RELEASE} v1 {backend}")


def test_a_release_from_init_to_revocation(run, ports):
    vkey = run("witness init witness.test --dir w").strip()
    assert run("witness key --dir w").strip() == vkey
    with started("witness serve --dir w", ports[0]) as witness_url:
        assert "add the log key" in run(f"{INIT} --witness '{vkey} {witness_url}'")
        assert "does not know the log" in run("cosign", 1)
        run(f"witness add-log {Publisher(Path()).vkey} --dir w")
        with started("serve", ports[1]) as url:
            monitor = f"monitor --service service.toml --log {url}"
            write_compose(run, f"scrt-tdx {LOCAL}")
            shutil.copytree(".", "backup", ignore=shutil.ignore_patterns("backup"))
            assert "+ release v1" in run(f"{RELEASE} v1")
            assert "old backup" in run("cosign --dir backup", 1)
            assert "on SecretVM prod v0.0.34 small," in run("show")
            assert "~ release v1" in run(f"{RELEASE} v1 --days 5")
            assert "entry 3 is in force" in run(f"node add b {'b' * 32}")
            assert "FINDING" in run(f"{monitor} --registry sev.json", 1)
            report = run(f"{monitor} {REGISTRIES}")
            assert "ok: 4 entries" in report
            assert "warning" not in report

            assert "every client does after" in run("revoke v1")
            assert "never comes back" in run(f"{RELEASE} v2", 2)
            assert "entry 4: - release v1" in run(f"{monitor} {REGISTRIES}")
    assert "cannot reach" in run(f"{monitor} {REGISTRIES}", 1)
    output = run("node remove a", 1)
    assert "- node a" in output
    assert "NOT IN FORCE" in output


def test_the_roster(run):
    assert "trust_publisher" in run(INIT)
    before = Path("service.toml").read_bytes()
    assert "nothing changed" in run(f"node add a {'a' * 32}")
    assert "other hardware" in run(f"node add a {'b' * 32}", 2)
    assert "hex digits" in run("node add c 123", 2)
    assert "a node's name" in run(f"node add c/d {'c' * 32}", 2)
    assert "it has a" in run("node remove c", 2)
    run(f"node add c {'c' * 32}")
    assert "new clients to start from" in run("node remove a")
    assert run("show").splitlines()[1:] == [f"node c on hardware {'c' * 32}"]
    output = run("node remove c")
    assert "min_nodes" in output
    assert "keeps it from reading the log" in output
    assert Path("service.toml").read_bytes() == before


def test_releases_that_could_not_work_or_be_checked_are_refused(run):
    assert "`underseal-publisher init`" in run("revoke v1", 2)
    run(INIT)
    Path("node.yaml").write_bytes(node_compose())
    assert "not this log's" in run(f"{RELEASE} v1", 2)

    Path("backend.yaml").write_text(BACKEND)
    backend = "--backend-compose backend.yaml"
    write_compose(
        run, f"scrt-tdx --backend-url https://b.test {backend} --backend-registry tdx.csv"
    )
    strict = Path("node.yaml").read_text()
    Path("node.yaml").write_text(strict.replace('"UpToDate"', '"OutOfDate"'))
    assert "looser than the service file's" in run(f"{RELEASE} v1 {backend}", 2)
    Path("node.yaml").write_text(strict)
    assert "--backend-compose" in run(f"{RELEASE} v1", 2)
    model = f"m (claimed weights {'0' * 64}) on a backend with compose {digest(BACKEND)}"
    assert model in run(f"{RELEASE} v1 {backend}")
    assert len(list(Path("log/compose").iterdir())) == 2

    write_compose(run, f"scrt-tdx {LOCAL}")
    assert "choose a new name" in run(f"{RELEASE} v1", 2)
    assert "it has v1" in run("revoke v2", 2)


def test_a_backend_whose_operator_could_change_its_code_is_not_released(run):
    run(INIT)
    backend = "--backend-compose backend.yaml"
    remote = f"scrt-tdx --backend-url https://b.test {backend} --backend-registry tdx.csv"
    pinned, tagged = BACKEND, BACKEND.replace(SERVER_IMAGE, "vllm:latest")
    Path("backend.yaml").write_text(pinned)
    written = run(f"{COMPOSE} {remote}")

    Path("backend.yaml").write_text(tagged)
    Path("node.yaml").write_text(written.replace(digest(pinned), digest(tagged)))
    reason = "backend.yaml:3: services.model.image: an image needs its digest"
    assert reason in run(f"{RELEASE} v1 {backend}", 2)
    assert reason in run(f"{COMPOSE} {remote}", 2)


def test_sev_snp_needs_a_floor(run):
    floor = "[snp_floor.Genoa]\r\nboot_loader=1\r\ntee=0\r\nsnp=2\r\nmicrocode=3\r\n"
    Path("hardware.toml").write_text(floor, encoding="utf-8-sig")
    run(f"{INIT} --hardware hardware.toml --min-nodes 2 --issuer https://issuer.test")
    service = Publisher(Path()).service()
    assert (service.min_nodes, service.issuer) == (2, "https://issuer.test")
    write_compose(run, f"sev-snp {LOCAL}")
    run(f"{RELEASE} v1")
    Path("service.toml").write_text(Path("service.toml").read_text().split("\n[hardware")[0])
    assert "snp_floor" in run(f"{RELEASE} v1", 2)


def test_following_outlasts_a_short_outage_but_not_a_finding_or_a_long_one(run, monkeypatch):
    def follow(*passes):
        async def check(self, clock):
            if error := next(results):
                raise error
            self.vouched_until = 5000

        results = iter(passes)
        monkeypatch.setattr(monitor_cli.Monitor, "check", check)
        return run(f"monitor --service service.toml {REGISTRIES} --follow", 1).splitlines()

    run(f"{INIT} --log-url https://log.test")
    monkeypatch.setattr(monitor_cli, "time", Mock(time=Mock(side_effect=[0, 5000, 5001])))
    down, finding = NetworkError("down"), VerificationError("log", "finding")
    assert follow(None, down, None, finding) == ["warning: down", f"error: {finding}"]
    assert follow(None, down, down) == ["warning: down", "error: down"]


def test_text_from_a_log_stays_text(capsys):
    say("a\x1b[2J\nb\u202e")
    assert capsys.readouterr().out == "a\\x1b[2J\\nb\\u202e\n"


def test_a_fleet_joins_in_one_entry(run):
    run(INIT)
    rows = "".join(f"n{n},{n:0128x},m{n % 3}\n" for n in range(5000))
    Path("fleet.csv").write_text(f"name,hardware_id,models\n{rows}")
    output = run("node add --file fleet.csv")
    assert "4,980 added" in output
    assert "entry 1 is in force" in output
    assert len(output.splitlines()) == 23
    assert "~ node n1" in run(f"node add n1 {1:0128x} --model b --model a")
    assert Publisher(Path()).manifest().nodes[2].models == ("a", "b")
    assert len(run("node remove nobody", 2)) < 400

    Path("fleet.csv").write_text(f"name,hardware_id\nnew,{'1' * 32}\nn7,{'2' * 32}\n")
    assert "n7 is on the roster with other hardware" in run("node add --file fleet.csv", 2)
    assert len(Publisher(Path()).manifest().nodes) == 5001
    for line in ("node add", "node add x", "node add --file fleet.csv --model m"):
        assert "or --file and nothing else" in run(line, 2)


def test_init_says_what_apps_must_accept(run):
    assert "trust_publisher=True" in (output := run(f"{INIT} --dir own"))
    assert "trust_operator" not in output
    Path("old.toml").write_text('tdx_statuses = ["UpToDate", "OutOfDate"]')
    assert "trust_operator=True" in run(f"{INIT} --dir old --hardware old.toml")
    with reserved() as port:
        public = " ".join(f"--witness '{key} http://127.0.0.1:{port}'" for key in witnesses.PUBLIC)
        assert "trust_" not in run(f"{INIT} --dir public {public}")
        assert "over a day" in run(f"{INIT} --dir slow {public} --max-age 90000")


def test_the_first_change_to_a_log_of_version_1_says_what_it_means(run):
    shutil.copytree(ROOT / "tests/stored/10234b1/publisher", "old")
    assert "It is of version 1" in run("cosign --dir old")
    assert "first entry of version 2" in run("node remove two --dir old")
    assert "version" not in run("cosign --dir old")


def test_init_takes_several_relays(run):
    run(f"{INIT} --relay https://second.test")
    assert Publisher(Path()).service().relays[1:] == ("https://second.test",)
    assert "relay" in run(f"{INIT} --relay http://plain.test --dir plain", 2)
