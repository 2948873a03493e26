"""How each model server must be run: no logs, no cache shared between users, nothing outside."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from underseal_core.manifest import Server

PORT = 8080
WEIGHTS = "/weights"

_COUNT = r"[0-9]{1,9}"
_WORD = r"[a-z][a-z0-9_]{0,39}"
# Servers split a name at commas, and take one that starts with a dash for a flag.
_NAME = r"[A-Za-z0-9][A-Za-z0-9._:/-]*"
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}"


@dataclass(frozen=True)
class Profile:
    name: str  # The pattern of a model's name.
    name_hint: str
    command: str  # `{name}` stands for the model's name.
    environment: Mapping[str, str]
    # What an operator may add, with the pattern of its value; None for a flag that has none.
    tuning: Mapping[str, str | None]

    def allows(self, option: str, value: str | None) -> bool:
        if option not in self.tuning:
            return False
        pattern = self.tuning[option]
        return value is None if pattern is None else bool(re.fullmatch(pattern, value or ""))


PROFILES: dict[Server, Profile] = {
    "llama.cpp": Profile(
        name=_NAME,
        name_hint="letters, digits and . _ : / -",
        command=f"--model {WEIGHTS}/model.gguf --alias {{name}} --host 0.0.0.0 --port {PORT}"
        " --log-disable --no-slots --no-ui --no-cache-prompt --cache-ram 0 --offline",
        environment={},
        tuning={
            "--ctx-size": _COUNT,
            "--parallel": _COUNT,
            "--threads": _COUNT,
            "--batch-size": _COUNT,
            "--ubatch-size": _COUNT,
            "--n-gpu-layers": _COUNT,
            "--embeddings": None,
            "--reranking": None,
        },
    ),
    "vllm": Profile(
        name=_NAME,
        name_hint="letters, digits and . _ : / -",
        # The other weight formats are pickles, which run code.
        command=f"{WEIGHTS} --served-model-name {{name}} --host 0.0.0.0 --port {PORT}"
        " --load-format safetensors --disable-uvicorn-access-log --no-enable-prefix-caching"
        " --mm-processor-cache-gb 0 --allowed-media-domains none.invalid",
        # Without USER, PyTorch looks for a name that the image has not got for this user id.
        environment={"USER": "model", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"},
        tuning={
            "--max-model-len": _COUNT,
            "--max-num-seqs": _COUNT,
            "--tensor-parallel-size": _COUNT,
            "--gpu-memory-utilization": r"0\.[0-9]{1,3}",
            "--dtype": _WORD,
            "--enable-auto-tool-choice": None,
            "--tool-call-parser": _WORD,
            "--reasoning-parser": _WORD,
        },
    ),
    "ollama": Profile(
        name=rf"(?!.*[:-](?i:cloud)\Z)([A-Za-z0-9_][A-Za-z0-9_-]{{0,79}}/)?{_PART}:{_PART}",
        name_hint="the form model:tag, as `ollama list` shows it, and no cloud model",
        command="serve",
        environment={
            "OLLAMA_HOST": f"0.0.0.0:{PORT}",
            "OLLAMA_MODELS": WEIGHTS,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NOPRUNE": "1",
            # Unloading an idle model would tell the next user that nobody else had asked.
            "OLLAMA_KEEP_ALIVE": "-1",
        },
        tuning={"OLLAMA_CONTEXT_LENGTH": _COUNT, "OLLAMA_NUM_PARALLEL": _COUNT},
    ),
}
