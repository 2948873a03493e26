"""The images: the same from anywhere, with only their own code, and working together."""

import asyncio
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from support.compose import GATEWAY_IMAGE, node_compose, tdx_image
from support.containers import Container, in_namespaces, inputs, lock, registry_csv
from support.data import ROOT
from system.building import SOURCES, copy_source, make_images
from underseal_core.node_file.release import release_of
from underseal_publisher.log import edits, server
from underseal_publisher.log.publisher import Publisher

pytestmark = pytest.mark.timeout(1800)  # The first test also downloads and builds every image.


def test_another_folder_time_and_umask_give_the_same_digests(source, tmp_path):
    other = tmp_path / "somewhere else"
    copy_source(source, other)
    for path in other.rglob("*.py"):
        path.chmod(0o700)
        os.utime(path, (1e9, 1e9))
    again = make_images(
        other, "gateway relay client", umask=0o077, env=os.environ | {"TZ": "Asia/Tokyo"}
    )
    assert set(again) < set((source / "dist" / "images.txt").read_text().splitlines())
    assert [line.partition(":")[0] for line in again] == [
        "underseal-gateway@sha256",
        "underseal-relay@sha256",
        "underseal-client@sha256",
    ]


IMPORT_ALL = """
import importlib, pkgutil, ssl, sys
assert ssl.OPENSSL_VERSION_INFO >= (3, 5)
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, f"{sys.argv[1]}."):
    if module.name != "underseal._httpx2":  # For apps that bring that library.
        importlib.import_module(module.name)
print(ssl.create_default_context().cert_store_stats()["x509_ca"])
"""


@pytest.mark.parametrize("name", ["gateway", "relay", "publisher", "client"])
def test_an_image_has_all_that_its_code_needs_and_no_other_program(source, name, tmp_path):
    container = Container(source / "dist", name, tmp_path)
    files = container.files()
    own = Path(inputs.COMPONENTS[name][0]).name
    programs = {path for path in files if Path(path).parent.name in ("bin", "sbin")}
    assert programs == {"usr/bin/python3.11", f"usr/local/bin/{own.replace('_', '-')}"}
    assert not [path for path, status in files.items() if status.st_mode & 0o6000]
    assert not [path for path in files if {"pip", "ensurepip"} & set(path.split("/"))]
    installed = {
        p.name for p in (container.root / "usr/local/lib/python3.11/dist-packages").iterdir()
    }
    ours = {package for package in installed if package.startswith("underseal")}
    assert ours == {"underseal_core", "underseal_net", own}
    compiled = {path.split("/")[-2] for path in files if "/compiled__mypyc." in path}
    assert compiled == ours - {"underseal", "underseal_publisher"}
    assert ("cryptography" in installed) == (name != "relay")
    assert container.config["User"] == "65532:65532"

    command = container.command(["-Ic", IMPORT_ALL, own], program="python3.11")
    assert int(subprocess.check_output(command)) > 100  # Certificate authorities.


def test_a_verified_prompt_goes_through_the_images(source, tmp_path):
    script = ROOT / "tests" / "system" / "service_in_images.py"
    output = subprocess.check_output(
        in_namespaces(sys.executable, script, source / "dist", tmp_path),
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        timeout=400,
    )
    result = json.loads(output)
    (node,) = result["report"]["nodes"]
    assert result["report"]["ok"]
    assert {"hardware", "release", "log", "gpu"} <= {c["name"] for c in node["checks"] if c["ok"]}
    assert "capital of France" in result["answer"]
    assert result["weights"]
    assert result["written"] == []


def test_the_local_stack_answers(source, tmp_path):
    (state := tmp_path / "state").mkdir()
    os.chown(state, 1000, 1000)
    container = Container(source / "dist", "sandbox", tmp_path)
    up = container.command(["up", "--dir", "/state"], [f"{state}:/state"], user="1000:1000")
    # Like the stack, it shares this machine's loopback.
    with subprocess.Popen([word for word in in_namespaces(*up) if word != "--net"]) as process:
        try:
            while process.poll() is None and not (state / "sandbox.json").exists():
                time.sleep(0.2)
            chat = ["chat", f"--service={state / 'service.toml'}", "Hello there"]
            environment = os.environ | {"UNDERSEAL_STATE_DIR": str(tmp_path / "client")}
            answer = subprocess.check_output(
                [sys.executable, "-m", "underseal", *chat], env=environment
            )
        finally:
            process.kill()
    assert b"Hello there" in answer
    assert container.written() == []


def test_the_proxy_serves_as_a_sidecar(source, shared, tmp_path):
    given, state = tmp_path / "given", tmp_path / "kept"
    given.mkdir()
    state.mkdir()
    os.chown(state, 65532, 65532)
    (given / "service.toml").write_bytes(shared.service.read_bytes())
    (given / "key").write_text("the-key\n")
    container = Container(source / "dist", "client", tmp_path)
    proxy = container.command(
        ["proxy", "--service=/given/service.toml", "--key-file=/given/key", "--listen=127.0.0.1:0"],
        [f"{given}:/given:ro", f"{state}:/var/lib/underseal"],
    )
    # Like a pod's containers, it shares the app's loopback.
    command = [word for word in in_namespaces(*proxy) if word != "--net"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            origin = process.stdout.readline().split()[-1].removesuffix("/v1")
            with httpx.Client(base_url=origin, trust_env=False, timeout=60) as http:
                asked = {"model": shared.model, "prompt": "Hello there"}
                assert http.get("/healthz").status_code == 200
                assert http.post("/v1/completions", json=asked).status_code == 401
                http.headers.update({"authorization": "Bearer the-key", "host": "underseal"})
                assert "Hello there" in http.post("/v1/completions", json=asked).text
                assert "Who can see what" in http.get("/").text
        finally:
            process.kill()
    assert list(state.rglob("*.state"))
    assert container.written() == []


async def test_reproduce_tells_a_true_release_from_a_false_one(source, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)  # It may sign commits, or ignore files.

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return inputs.run("git", *identity, *words, cwd=source).strip()

    git("init")
    git("add", *SOURCES)
    git("commit", "--message=Release")
    commits = {"true": git("rev-parse", "HEAD")}
    # Its own scripts give a commit's digest. These spare a second compilation.
    (source / "images/build.py").write_text(f"print('underseal-gateway@sha256:{'0' * 64}')")
    git("commit", "--all", "--message=Another")
    commits["false"] = git("rev-parse", "HEAD")
    git("revert", "--no-edit", "HEAD")
    built = (source / "dist" / "images.txt").read_text().splitlines()[0]
    true = node_compose().replace(GATEWAY_IMAGE.encode(), f"registry.example/{built}".encode())
    publisher = Publisher.create(
        tmp_path, origin="log.example", relay="https://r.example", nodes=["a"]
    )
    for name, compose in {"true": true, "false": node_compose()}.items():
        commit = commits[name]
        release = release_of(
            compose, name, [tdx_image()], name=name, source_commit=commit, expires=2**32
        )
        publisher.update(partial(edits.add_release, release), [compose])
    (tmp_path / "tdx.csv").write_text(registry_csv(tdx_image()))
    (tmp_path / "other.csv").write_text(registry_csv(tdx_image(version="v1")))

    async with server.serving(publisher.log_directory, "127.0.0.1:0") as log:

        def reproduce(name, registry="tdx.csv"):
            # The copy borrows this environment instead of installing one.
            command = ["make", "--old-file=.venv/installed", f"BIN={Path(sys.executable).parent}"]
            command += ["reproduce", f"SERVICE={publisher.service_path}", f"LOG={log.url}"]
            command += [f"RELEASE={name}", f"REGISTRY={tmp_path / registry}"]
            return asyncio.to_thread(
                subprocess.run, command, cwd=source, capture_output=True, text=True, umask=0o077
            )

        result = await reproduce("true")
        assert result.returncode == 0, result.stderr
        assert f"builds the gateway {built.partition('@')[2]}" in result.stdout
        assert "not rebuilt: the model server" in result.stdout
        for arguments, reason in [
            (["false"], "but the release runs"),
            (["true", "other.csv"], "not in the registry"),
            (["absent"], "it has true, false"),
        ]:
            result = await reproduce(*arguments)
            assert result.returncode != 0
            assert reason in result.stderr


def test_a_download_with_other_bytes_is_refused(source, tmp_path):
    package, digest = next(iter(inputs.read_lock(source / inputs.DEBIAN_LOCK).items()))
    (tmp_path / "lock").write_text(inputs.lock_line(package, digest[::-1]))
    with pytest.raises(inputs.Failed, match="not the pinned bytes"):
        inputs.debs(tmp_path / "lock", tmp_path)


def test_a_version_that_debian_no_longer_has_says_what_to_do(tmp_path):
    (tmp_path / "lock").write_text(inputs.lock_line("zlib1g:amd64=1:1.0-1", "0" * 64))
    with pytest.raises(inputs.Superseded, match="make images-lock"):
        inputs.debs(tmp_path / "lock", tmp_path)


@pytest.mark.parametrize("name", inputs.COMPONENTS)
def test_the_pins_meet_the_projects_requirements(name):
    pins = dict(pin.split("==") for pin in inputs.read_lock(ROOT / name / "requirements.txt"))
    for requirement in map(Requirement, lock.requirements(name)):
        assert pins.get(requirement.name, "0") in requirement.specifier, "run `make images-lock`"
