"""`first-vm` against a stand-in for a platform, which runs the real probe from each file."""

import asyncio
import json
import secrets
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import web

from support.compose import COMMIT, REGISTRY
from support.data import ROOT
from support.mock_vendors import factory, mock_vendors
from underseal_core.errors import ConfigError
from underseal_core.node_file.release import release_of
from underseal_gateway import __main__ as cli
from underseal_gateway.commands.first_vm import probe, steps
from underseal_gateway.commands.first_vm.command import first_vm
from underseal_gateway.commands.first_vm.observe import Addresses, NotDone
from underseal_gateway.commands.first_vm.steps import PLATFORMS, Step
from underseal_gateway.evidence import attester
from underseal_gateway.evidence.providers import MissingGrant
from underseal_net import server
from underseal_sandbox.hardware import Vm
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image

IMAGE = f"registry.example/gateway@sha256:{'a' * 64}"
DENIAL = "authorization denied by plugin opa-docker-authz: request rejected"


@dataclass
class Flaws:
    keeps_disk: str = ""  # Across a "reboot" alone, or an "update" too.
    obeys_env: bool = False
    open_log: bool = False
    attaches: bool = False
    denies: str = ""
    rewrites: bool = False


class Cloud:
    """Boots a file as a platform would. Each port answers 502 while no container has it."""

    def __init__(self, platform, folder, flaws, vendors):
        self.platform, self.folder, self.flaws, self.vendors = platform, folder, flaws, vendors
        self.hosting, self.volume = PLATFORMS[platform], folder / "volume"
        self.ports, self.kept, self.log, self.private, self.file = {}, {}, [], False, None

    async def boot(self, step, variables=None):
        file = (self.folder / steps.file_name(self.hosting, step)).read_bytes()
        same, self.file = file == self.file, file
        if not (self.flaws.keeps_disk == "update" or (self.flaws.keeps_disk and same)):
            shutil.rmtree(self.volume, ignore_errors=True)
            self.kept = {}
        self.volume.mkdir(exist_ok=True)
        document = json.loads(file) if self.hosting.is_dstack else None
        compose = yaml.safe_load(document["docker_compose_file"] if document else file)
        self.private = not document["public_logs"] if document else "x-secretvm" in compose
        self.ports, self.log, variables = {}, [], variables or {}
        services = compose["services"]
        if self.flaws.denies and self.flaws.denies in json.dumps(services):
            self.log, services = [f"Error response from daemon: {DENIAL}"], {}
        if self.flaws.obeys_env and "COMPOSE_FILE" in variables:
            services = {}
        running = {name: kept for name, kept in self.kept.items() if "restart" in kept[1]}
        for name, service in services.items():
            old = self.kept.get(name)
            running[name] = old if old and old[1] == service else (secrets.token_hex(6), service)
        self.kept, boot = self.kept | running, secrets.token_hex(16)
        # As Compose 2.26 does: with no service to attach to, it takes all.
        self.attaches = self.flaws.attaches or not any(
            service.get("attach", True) for service in services.values()
        )
        for container, service in running.values():
            await self.start(container, service, boot, variables if "env_file" in service else {})

    async def start(self, container, service, boot, variables):
        options = cli._parser().parse_args(service["command"])
        platform = None
        if options.provider:
            platform = attester.Platform(self.chip(service), self.vendors, factory().roots)
        seen = await probe.look(options.step, platform, self.volume, boot, container, variables)
        self.ports |= {port.split(":")[0]: probe.handler(seen) for port in service["ports"]}
        self.log.append(f"Container {service.get('container_name')} Started")
        if service.get("attach", True) or self.attaches:
            self.log.append(probe.output(options.step))

    def chip(self, service):
        def refuse(_):
            raise MissingGrant("this container may not open a vsock", steps.UNCONFINED)

        if self.platform == "scrt-tdx" and steps.UNCONFINED not in service["security_opt"]:
            return SimpleNamespace(quote=refuse)
        if self.hosting.is_dstack:
            booted = boot_events(self.file + b" " * self.flaws.rewrites, gpu=False)
            self.vm = DstackVm(factory(), "chip", booted, dstack_image())
        else:
            self.vm = Vm(factory(), "snp" if "snp" in self.platform else "tdx", "chip", self.file)
        return self.vm

    async def handle(self, request):
        if request.path != "/logs":
            container = self.ports.get(request.path[1:])
            return await container(request) if container else web.Response(status=502)
        if self.private and not self.flaws.open_log:
            return web.Response(status=404 if self.hosting.is_dstack else 401)
        return web.Response(text="\n".join(self.log))

    async def run(self, host="vm.example", gave_up=False):
        return await asyncio.to_thread(first_vm, self.folder, self.platform, IMAGE, host, gave_up)

    async def walk(self, until=None):
        passed = await self.run(None)
        for step in self.hosting.steps:
            if step is until:
                break
            variables = {"COMPOSE_FILE": "absent.yaml", probe.CANARY: "1"}
            await self.boot(step, variables if step is Step.ENV else None)
            passed = await self.run(gave_up="8000" not in self.ports)
        return passed

    @property
    def report(self):
        return (self.folder / "report.txt").read_text()

    def tests(self, verdict):
        rows = self.report.split("\n\n")[1].splitlines()
        return {row[9:27].strip() for row in rows if row.startswith(verdict)}


@pytest.fixture
async def cloud(tmp_path, monkeypatch):
    async with AsyncExitStack() as stack:
        vendors = await stack.enter_async_context(mock_vendors())

        async def make(platform="scrt-tdx", **flaws):
            made = Cloud(platform, tmp_path, Flaws(**flaws), vendors.client)
            url = (await stack.enter_async_context(server.serve(made.handle, "127.0.0.1:0"))).url
            made.addresses = Addresses(f"{url}/8000", f"{url}/8001", (f"{url}/logs",))
            monkeypatch.setattr(Addresses, "of", lambda *_: made.addresses)
            return made

        yield make


@pytest.mark.parametrize(("platform", "tests"), [*zip(PLATFORMS, (10, 9, 9, 8), strict=True)])
async def test_a_sound_platform_passes_every_test(cloud, platform, tests, capsys):
    made = await cloud(platform)
    assert await made.walk()
    assert (len(made.tests("ok")), made.tests("not run")) == (tests, set())
    facts = dict(line.split() for line in made.report.split("\n\n", 2)[2].splitlines() if line)
    assert facts["hardware_id"] == made.vm.hardware_id
    register = "launch_digest" if platform == "sev-snp" else "rtmr3"
    assert facts[register] == getattr(made.vm.measurements, register)
    assert facts[register] in facts["quote"]
    printed = capsys.readouterr()
    assert printed.out.endswith("report.txt to the publisher, and delete the VM.\n")
    assert all(probe.output("update") in stream for stream in printed)


BOOT, UPDATE = {"volume-boot", "container-boot"}, {"volume-update", "container-update"}


@pytest.mark.parametrize(
    ("platform", "flaws", "failed", "words"),
    [
        ("scrt-tdx", {"keeps_disk": "reboot"}, BOOT, "earlier boot again"),
        ("sev-snp", {"keeps_disk": "update"}, BOOT | UPDATE, "runs beside the new one"),
        ("gcp-tdx", {"obeys_env": True}, {"env"}, "`.env` chooses the file"),
        ("scrt-tdx", {"open_log": True}, {"closed-log"}, "anyone can read"),
        ("scrt-tdx", {"attaches": True}, {"silenced-output"}, "is public"),
        ("scrt-tdx", {"denies": "unconfined"}, {"seccomp", "quote"}, DENIAL),
        ("scrt-tdx", {"denies": "tdx_guest"}, {"device"}, DENIAL),
        ("dstack-tdx", {"open_log": True}, {"closed-log"}, "anyone can read"),
        ("dstack-tdx", {"keeps_disk": "update"}, BOOT | UPDATE, "can carry code"),
        ("dstack-tdx", {"rewrites": True}, {"events"}, "the file was changed"),
    ],
)
async def test_each_flaw_fails_its_own_tests(cloud, platform, flaws, failed, words):
    made = await cloud(platform, **flaws)
    assert not await made.walk()
    assert made.tests("FAILED") == failed
    assert words in made.report


async def test_what_is_still_to_do_is_named(cloud):
    made = await cloud()
    await made.walk(until=Step.SECCOMP)
    assert made.tests("not run") == {"seccomp", "device", "quote", "env"}
    assert "it needs step device" in made.report
    assert "env      Update the VM to env.yaml" in made.report


@pytest.mark.parametrize(
    ("step", "booted", "gave_up", "words"),
    [
        (Step.START, False, True, "does not answer"),
        (Step.REBOOT, False, False, "has not rebooted"),
        (Step.UPDATE, False, True, "does not answer"),
        (Step.DEVICE, False, False, "add --no-answer"),
        (Step.ENV, True, True, "without the variable"),
    ],
)
async def test_a_step_that_is_not_done_is_not_recorded(cloud, step, booted, gave_up, words):
    made = await cloud()
    await made.walk(until=step)
    if booted:
        await made.boot(step)
    with pytest.raises(NotDone, match=words):
        await made.run(gave_up=gave_up)
    assert not (made.folder / f"seen-{step}.json").exists()


async def test_a_port_that_is_out_of_reach_passes_nothing(cloud):
    made = await cloud()
    await made.run(None)
    await made.boot(Step.START)
    del made.ports["8001"]
    with pytest.raises(NotDone, match="second container"):
        await made.run()
    made.addresses = Addresses(made.addresses.probe, made.addresses.leftover, ())
    await made.walk()
    assert made.tests("not run") == {"closed-log", "silenced-output"}


async def test_a_folder_belongs_to_one_platform(cloud):
    made = await cloud()
    await made.walk(until=Step.REBOOT)
    with pytest.raises(ConfigError, match="another platform or image"):
        first_vm(made.folder, "sev-snp", IMAGE, None, False)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 0, "Do step start"),
        (["--platform", "other"], 2, "one of scrt-tdx"),
        (["--image", "gateway:latest"], 2, "with its digest"),
        (["--host", "https://vm.example/"], 2, "no scheme or port"),
        (["--no-answer"], 2, "needs --host"),
    ],
)
def test_the_command(tmp_path, monkeypatch, capsys, arguments, status, words):
    line = ["first-vm", str(tmp_path / "new"), "--platform", "scrt-tdx", "--image", IMAGE]
    monkeypatch.setattr("sys.argv", ["underseal-gateway", *line, *arguments])
    monkeypatch.setattr(Addresses, "of", None)
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert ended.value.code == status
    assert words in "".join(capsys.readouterr())


@pytest.mark.parametrize("platform", PLATFORMS)
def test_no_file_can_be_released_or_names_a_variable(platform):
    for step in PLATFORMS[platform].steps:
        file = steps.file_for(PLATFORMS[platform], step, IMAGE, unconfined=True)
        assert b"$" not in file
        with pytest.raises(ConfigError):
            release_of(file, "probe", REGISTRY, name="a", source_commit=COMMIT, expires=1)


@pytest.mark.parametrize("platform", ["scrt-tdx", "gcp-tdx", "sev-snp"])
def test_the_probe_asks_for_what_a_node_does(platform):
    def read(step):
        return yaml.safe_load(steps.file_for(hosting, step, IMAGE, Step.SECCOMP in hosting.steps))

    hosting = PLATFORMS[platform]
    node = yaml.safe_load((ROOT / f"compose/node/{platform}-llama.cpp.yaml").read_text())
    ours, gateway = read(Step.DEVICE)["services"]["probe"], node["services"]["gateway"]
    for key in ("user", "cap_drop", "security_opt", "devices"):
        assert ours.get(key) == gateway.get(key)
    assert ours["volumes"][1:] == gateway.get("volumes", [])
    assert read(Step.START)["x-secretvm"] == node["x-secretvm"]
    for key in ("attach", "logging"):
        assert read(Step.UPDATE)["services"]["probe"][key] == node["services"]["model-1"][key]


def test_on_dstack_the_probe_has_a_nodes_settings():
    node = json.loads((ROOT / "compose/node/dstack-tdx-llama.cpp.json").read_text())
    ours = json.loads(steps.file_for(PLATFORMS["dstack-tdx"], Step.DEVICE, IMAGE, False))
    differing = {key for key in node | ours if node.get(key) != ours.get(key)}
    assert differing == {"name", "docker_compose_file", "verity_volumes"}


def test_the_serving_process_does_not_import_it():
    code = (
        "import sys, underseal_gateway.__main__, underseal_gateway.serve;"
        "sys.exit(any('first_vm' in name for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
