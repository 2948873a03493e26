"""Underseal as users install it, away from the checkout."""

import subprocess
import sys

import pytest

from support.data import ROOT

pytestmark = pytest.mark.timeout(600)

SERVER_ONLY = {"aiohttp", "httptools", "prometheus_client", "pycryptodome", "uvloop", "valkey"}


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    scripts = folder / "venv" / "bin"
    subprocess.run([scripts / "pip", "install", "--quiet", requirement], check=True)
    return scripts


def require_demo(scripts, folder):
    done = run(scripts / "underseal-sandbox", "demo", "marmalade", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "You said: marmalade" in done.stdout


def test_a_wheel_brings_the_client_alone_until_an_extra_is_asked_for(tmp_path, shared):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    scripts = install(tmp_path, wheel)
    frozen = run(scripts / "pip", "freeze", cwd=tmp_path).stdout
    assert not SERVER_ONLY & {line.partition("==")[0].lower() for line in frozen.splitlines()}

    done = run(scripts / "underseal", "chat", "--service", shared.service, "hi", cwd=tmp_path)
    assert done.stdout.endswith("You said: hi\n"), done.stderr
    for extra in ("relay", "gateway", "publisher", "sandbox"):
        arguments = {"sandbox": ["demo"], "publisher": ["--help"]}.get(extra, [])
        done = run(scripts / f"underseal-{extra}", *arguments, cwd=tmp_path)
        assert done.returncode == 2
        assert f"needs the `{extra}` extra" in done.stderr

    for extra in ("relay", "gateway", "publisher", "sandbox"):
        subprocess.run([scripts / "pip", "install", "--quiet", f"{wheel}[{extra}]"], check=True)
        assert run(scripts / f"underseal-{extra}", "--help", cwd=tmp_path).returncode == 0
    require_demo(scripts, tmp_path)


def test_a_git_address_installs_a_working_demo(tmp_path):
    # The pip of Python 3.11 takes no address without a host.
    require_demo(install(tmp_path, f"underseal[sandbox] @ git+file://localhost{ROOT}"), tmp_path)
