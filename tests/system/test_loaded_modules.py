"""What a serving gateway and relay have loaded, once they have answered a verified prompt."""

import json
import sys
from pathlib import Path

import underseal
from stress.load import CHAT
from stress.model import Prompt
from support.deployment import Deployment

UNWANTED = {
    "anyio",
    "h11",
    "httpcore",
    "httpx",
    "typer",
    "rich",
    "pydantic",
    "underseal_gateway.commands",
}


def test_the_servers_load_only_what_serving_needs(tmp_path):
    service = Deployment(tmp_path, "stress.model", nodes=1)
    (node,) = service.plan.nodes
    (tmp_path / "node.yaml").write_bytes(service.plan.published)
    run = [sys.executable, Path(__file__).with_name("listing_modules.py")]
    vendors = service.plan.url("vendors")
    service.commands[node] = [*run, "gateway", node, vendors, "--config", f"{node}.toml"]
    service.commands["relay"] = [*run, "relay", "--config", "relay.toml"]
    prompt = Prompt()
    with service:
        with underseal.Client(service.service, tls=service.tls()) as client:
            answer = client.post(CHAT, json=prompt.document())
        assert prompt.is_answered_by(answer.content)
        for name in ("relay", node):
            service.running[name].terminate()
        assert [service.running[name].wait(60) for name in ("relay", node)] == [0, 0]

    for component in ("gateway", "relay"):
        loaded = json.loads((tmp_path / f"{component}.modules").read_text())
        assert "aiohttp" in loaded
        assert not UNWANTED & set(loaded)
        # docs/images.md gives these figures.
        files = {file for file in loaded.values() if file and file.endswith(".py")}
        libraries = [file for file in files if "-packages/" in file and "/underseal" not in file]
        lines = sum(Path(file).read_bytes().count(b"\n") for file in libraries)
        print(f"{component}: {lines:,} lines of libraries")
