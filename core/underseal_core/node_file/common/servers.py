"""How each model server must be run: no logs, no cache shared between users, nothing outside.

A node's layout and the check of a remote backend both read this table.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from underseal_core.protocol.manifest import Server

PORT = 8080
WEIGHTS = "/weights"

# Flags and variables by name. A flag starts with `--`, and None stands for one with no value.
Options = Mapping[str, str | None]

_COUNT = r"[0-9]{1,9}"
_WORD = r"[a-z][a-z0-9_]{0,39}"
# Servers split a name at commas, and take one that starts with a dash for a flag.
_NAME = r"[A-Za-z0-9][A-Za-z0-9._:/-]*"
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}"
_FILE = r"/[A-Za-z0-9._/-]*"
_HOST = r"[0-9.]{7,15}"
_PROGRAMS = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CUDA = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/usr/local/cuda/lib64"


@dataclass(frozen=True)
class Profile:
    name: str  # The pattern of a model's name.
    name_hint: str
    # The official image's entry point, and what it needs of that image's variables. Both are for
    # a file that starts the server itself.
    program: tuple[str, ...]
    image_environment: Mapping[str, str]
    # The first argument, if that is no flag: on a node, and the pattern of a backend's.
    operand: tuple[str, str] | None
    node: Options  # Where a node's server finds its weights and listens. `{name}` is the model's.
    backend: Options  # The patterns of what a backend may say of those things, and of TLS.
    required: Options
    tuning: Options  # What an operator may add, with the pattern of its value.
    api_key: str | None  # The variable that holds a backend's key.


def allows(patterns: Options, option: str, value: str | None) -> bool:
    if option not in patterns:
        return False
    pattern = patterns[option]
    return value is None if pattern is None else bool(re.fullmatch(pattern, value or ""))


def is_flag(option: str) -> bool:
    return option.startswith("--")


PROFILES: dict[Server, Profile] = {
    "llama.cpp": Profile(
        name=_NAME,
        name_hint="letters, digits and . _ : / -",
        program=("llama-server",),
        image_environment={"PATH": f"/app:{_PROGRAMS}", "LD_LIBRARY_PATH": f"/app:{_CUDA}"},
        operand=None,
        node={
            "--model": f"{WEIGHTS}/model.gguf",
            "--alias": "{name}",
            "--host": "0.0.0.0",
            "--port": str(PORT),
        },
        backend={
            "--model": _FILE,
            "--mmproj": _FILE,
            "--alias": _NAME,
            "--host": _HOST,
            "--port": _COUNT,
            "--ssl-cert-file": _FILE,
            "--ssl-key-file": _FILE,
        },
        required={
            "--log-disable": None,
            "--no-slots": None,
            "--no-ui": None,
            "--no-cache-prompt": None,
            "--cache-ram": "0",
            # Or a request goes to the slot that holds the most alike prompt, which tests a guess.
            "--slot-prompt-similarity": "0",
            "--offline": None,
            # Or each token can read its own part of the weights from disk, which the host sees.
            "--no-mmap": None,
        },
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
        api_key="LLAMA_API_KEY",
    ),
    "vllm": Profile(
        name=_NAME,
        name_hint="letters, digits and . _ : / -",
        program=("vllm", "serve"),
        image_environment={
            "PATH": f"/opt/venv/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:{_PROGRAMS}",
            "LD_LIBRARY_PATH": _CUDA,
            "CUDA_HOME": "/usr/local/cuda",  # It compiles kernels as it starts.
        },
        operand=(WEIGHTS, _FILE),
        node={
            "--served-model-name": "{name}",
            "--host": "0.0.0.0",
            "--port": str(PORT),
            # Without it, PyTorch looks for a name that the image has not got for this user id.
            "USER": "model",
        },
        backend={
            "--served-model-name": _NAME,
            "--host": _HOST,
            "--port": _COUNT,
            "--ssl-certfile": _FILE,
            "--ssl-keyfile": _FILE,
            "USER": _WORD,
        },
        required={
            "--load-format": "safetensors",  # The other formats are pickles, which run code.
            "--disable-uvicorn-access-log": None,
            "--no-enable-prefix-caching": None,
            "--mm-processor-cache-gb": "0",
            "--allowed-media-domains": "none.invalid",
            # Or it ends its answers when it is stopped, and on some routes they look whole.
            "--shutdown-timeout": "30",
            # Or it keeps everyone's schemas, and how fast it compiles one tests a guess.
            "VLLM_XGRAMMAR_CACHE_MB": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
        },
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
        api_key="VLLM_API_KEY",
    ),
    "ollama": Profile(
        name=rf"(?!.*[:-](?i:cloud)\Z)([A-Za-z0-9_][A-Za-z0-9_-]{{0,79}}/)?{_PART}:{_PART}",
        name_hint="the form model:tag, as `ollama list` shows it, and no cloud model",
        program=("ollama",),
        image_environment={
            "PATH": _PROGRAMS,
            "LD_LIBRARY_PATH": "/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
        },
        operand=("serve", "serve"),
        node={"OLLAMA_HOST": f"0.0.0.0:{PORT}", "OLLAMA_MODELS": WEIGHTS, "OLLAMA_NOPRUNE": "1"},
        backend={
            "OLLAMA_HOST": rf"{_HOST}(:{_COUNT})?",
            "OLLAMA_MODELS": _FILE,
            "OLLAMA_NOPRUNE": "1",
        },
        required={
            "OLLAMA_NO_CLOUD": "1",
            # Unloading an idle model would tell the next user that nobody else had asked.
            "OLLAMA_KEEP_ALIVE": "-1",
        },
        tuning={"OLLAMA_CONTEXT_LENGTH": _COUNT, "OLLAMA_NUM_PARALLEL": _COUNT},
        api_key=None,
    ),
}


def context_of(tuning: Options) -> int | None:
    """Returns the tokens that one request may hold, if the tuning says. Slots share llama.cpp's."""
    shared = int(tuning.get("--ctx-size") or 0) // (parallel_of(tuning) or 1)
    own = tuning.get("--max-model-len") or tuning.get("OLLAMA_CONTEXT_LENGTH")
    return int(own or shared) or None


def parallel_of(tuning: Options) -> int | None:
    """Returns how many prompts a server with this tuning runs at once, unless it is the default."""
    options = "--parallel", "--max-num-seqs", "OLLAMA_NUM_PARALLEL"
    return max(int(tuning.get(option) or 0) for option in options) or None
