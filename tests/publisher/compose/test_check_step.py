"""The step of a dstack node that ties a volume to the weights' digest, run as it is written."""

import json
import sys

import pytest

from support.compose import FILES, GATEWAY_IMAGE, LOG_KEY, SERVER_IMAGE, VERITY_ROOT, digest, read
from underseal_core.attestation.types import Policy
from underseal_core.node_file.common import layout
from underseal_core.protocol.gateway_config import LogConfig, ModelConfig
from underseal_gateway.__main__ import main
from underseal_publisher.compose.generate import generate, node_config

BLOBS = [{"digest": f"sha256:{digest(blob)}", "size": 1} for blob in "ab"]
MANIFEST = json.dumps({"config": BLOBS[0], "layers": BLOBS[1:]})
VOLUMES = {  # What weights_sha256 is the digest of, and the files.
    "llama.cpp": ("GGUF", {"model.gguf": "GGUF"}),
    "vllm": (FILES, {"config.json": "config", "model.safetensors": "tensors"}),
    "ollama": (
        MANIFEST,
        {"manifests/registry.ollama.ai/library/smol/1": MANIFEST}
        | {f"blobs/sha256-{digest(blob)}": blob for blob in "ab"},
    ),
}


@pytest.mark.parametrize("server", VOLUMES)
def test_it_passes_only_a_volume_with_exactly_the_weights(server, tmp_path, monkeypatch, capsys):
    named, files = VOLUMES[server]
    model = ModelConfig("smol:1", layout.api_url(1), digest(named), server)
    config = node_config(
        "dstack", False, LogConfig("https://l.example", LOG_KEY), [model], Policy()
    )
    local = layout.LocalServer(SERVER_IMAGE, weights_files=named, verity_root=VERITY_ROOT)
    text = json.loads(generate(GATEWAY_IMAGE, config, [local]))["docker_compose_file"]
    command = read(text.encode())["services"]["weights-1"]["command"]
    words = [str(tmp_path) if word == "/weights" else word for word in command]
    monkeypatch.setattr(sys, "argv", ["underseal-gateway", *words])

    def refusal():
        with pytest.raises(SystemExit, match="1"):
            main()
        return capsys.readouterr().err

    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    main()
    assert "the weights match" in capsys.readouterr().err
    for name, content in files.items():
        path = tmp_path / name
        path.write_text(f"{content} ")
        assert f"{name} has SHA-256" in refusal()
        path.unlink()
        assert f"{name}: No such file" in refusal()
        path.symlink_to(__file__)
        assert "not a plain file" in refusal()
        path.unlink()
        path.write_text(content)
    (tmp_path / "adapter").touch()
    assert "no part of the weights" in refusal()
