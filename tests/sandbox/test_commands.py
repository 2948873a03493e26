import json
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest

import underseal
from support.service import CHAT, chat, wait_until

COMMAND = [sys.executable, "-m", "underseal_sandbox"]


def run(*arguments):
    environment = {**os.environ, "COLUMNS": "400"}
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, timeout=60, env=environment
    )


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_the_demo_shows_the_checks_the_answer_and_the_prompt_at_the_model_alone():
    done = run("demo", "marmalade [/x]", "--workload", "secretvm", "--workload", "dstack")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("  ok  ") == 10
    assert "not a real model. You said: marmalade [/x]" in done.stdout
    assert re.search(r"SecretVM .* trusts the operator and the publisher\n", done.stdout)
    assert re.search(r"dstack .* trusts the publisher alone\n", done.stdout)
    rows = [line.split("│")[2:4] for line in done.stdout.splitlines() if "│" in line]
    at_relay, at_model = ("".join(column) for column in zip(*rows, strict=True))
    assert "marmalade" in at_model
    assert "marmalade" not in at_relay
    assert "sk-my-account" not in at_relay + at_model
    assert not os.path.exists(os.environ["UNDERSEAL_STATE_DIR"])  # noqa: PTH110


@pytest.mark.parametrize("check", ["key", "backend"])
def test_the_demo_of_a_fault_refuses(check):
    done = run("demo", "--fault", f"swapped-{check}")
    assert done.returncode == 1
    assert f"FAILED {check}" in done.stdout
    assert "Answer" not in done.stdout


def test_up_runs_each_party_as_a_process_until_sigterm(tmp_path, shared):
    path = tmp_path / "a folder" / "sandbox.json"
    arguments = ["up", "--dir", path.parent, "--nodes", "2", "--backend", shared.plan.url("model")]
    arguments += ["--workload", "dstack"]
    path.parent.mkdir()
    path.with_name("service.toml").write_text(shared.service.read_text())  # An earlier sandbox's.
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL) as up:
        try:
            wait_until(lambda: path.exists() or up.poll() is not None)
            described = json.loads(path.read_text())
            assert set(described) == {"relay", "nodes", "model"}
            pids = {described["relay"]["pid"], *(node["pid"] for node in described["nodes"])}
            assert len(pids - {up.pid}) == 3
            for node in described["nodes"]:
                keys = [httpx.get(node[url]).content for url in ("relay_url", "gateway_url")]
                assert keys[0] == keys[1] != b""
            assert "already running" in run(*arguments).stderr

            os.kill(described["nodes"][0]["pid"], signal.SIGKILL)
            with underseal.Client(path.with_name("service.toml")) as client:
                assert client.post(CHAT, json=chat(model=described["model"])).status_code == 200
        finally:
            up.terminate()
    assert up.returncode == 0
    assert not any(map(alive, pids))
    assert not path.exists()


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ([], "not a sandbox's"),
        (["--workload", "dstack", "--platform", "snp"], "need the workload secretvm"),
        (["--relay-rate", "0.00001"], "rate is from"),
        (["--backend", "http://127.0.0.1:1/v1", "--model", "m"], "must be an origin"),
    ],
)
def test_up_refuses_bad_input_and_overwrites_nothing(tmp_path, arguments, why):
    (tmp_path / "service.toml").write_text("mine")
    done = run("up", "--dir", tmp_path, *arguments)
    assert done.returncode == 2
    assert why in done.stderr
    assert (tmp_path / "service.toml").read_text() == "mine"


def test_up_keeps_a_real_service_file_in_an_earlier_sandboxs_folder(tmp_path, shared):
    (tmp_path / "parties").mkdir()
    (tmp_path / "parties/.underseal-sandbox").touch()
    real = re.sub(r"(?ms)^\[+simulated.*?(?=^\[|\Z)", "", shared.service.read_text())
    (tmp_path / "service.toml").write_text(real)
    with underseal.Client(tmp_path / "service.toml") as client:
        assert not client.simulated
    assert "not a sandbox's" in run("up", "--dir", tmp_path).stderr
    assert (tmp_path / "service.toml").read_text() == real


def test_the_pytest_fixture(underseal_sandbox):
    with underseal.Client(underseal_sandbox.service) as client:
        assert client.post(CHAT, json=chat(model=underseal_sandbox.model)).status_code == 200
