"""Records the real model's answer to each prompt, event by event."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx

from support import llama
from support.data import ROOT

from .prompts import PROMPTS

CACHE = ROOT / ".cache/traffic/answers"
MAX_TOKENS = 96
SLOTS = 80  # llama.cpp turns to BLAS at 32 tokens a step, and is then several times faster.
FLAGS = (
    *llama.PRIVATE,
    *("--model", ROOT / ".cache/traffic/smollm2-q8.gguf"),
    *("--parallel", str(SLOTS), "--ctx-size", str(160 * SLOTS), "--kv-unified"),
    # With a cache of 8 bits, attention skips the cells of the other slots.
    *("--cache-type-k", "q8_0", "--cache-type-v", "q8_0"),
)


def request(prompt):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": prompt.text},
    ]
    return {"messages": messages, "stream": True, "max_tokens": MAX_TOKENS, "seed": 1}


def answers():
    """The events of each prompt's answer. Only those that are not cached are generated."""
    if missing := [prompt for prompt in PROMPTS if not _path(prompt).exists()]:
        print(f"generating {len(missing)} answers", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        with llama.serve(FLAGS) as origin, ThreadPoolExecutor(SLOTS) as threads:
            list(threads.map(lambda prompt: _record(origin, prompt), missing))
    return [
        [event + b"\n\n" for event in _path(prompt).read_bytes().split(b"\n\n")[:-1]]
        for prompt in PROMPTS
    ]


def _path(prompt):
    return CACHE / hashlib.sha256(json.dumps(request(prompt)).encode()).hexdigest()


def _record(origin, prompt):
    url = f"{origin}/v1/chat/completions"
    body = httpx.post(url, json=request(prompt), trust_env=False, timeout=None).content
    if not body.endswith(b"data: [DONE]\n\n"):
        raise RuntimeError(f"the model did not finish its answer to: {prompt.text}")
    part = _path(prompt).with_suffix(".part")
    part.write_bytes(body)
    part.rename(_path(prompt))
