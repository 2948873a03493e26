"""Records the real model's answer to each prompt: its events, and the gaps between them."""

import ctypes
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx

from support import llama
from support.data import ROOT

from .prompts import FORMS

CACHE = ROOT / ".cache/traffic/answers"
RUNAWAY = 1024  # Tokens. A model this small can loop for ever.
SLOTS = 64  # llama.cpp turns to BLAS at 32 tokens a step, and is then several times faster.
FLAGS = (
    *llama.PRIVATE,
    *("--model", ROOT / ".cache/traffic/smollm2-q8.gguf"),
    *("--parallel", str(SLOTS), "--ctx-size", str(400 * SLOTS), "--kv-unified"),
    # With a cache of 8 bits, attention skips the cells of the other slots.
    *("--cache-type-k", "q8_0", "--cache-type-v", "q8_0"),
    # The model's own template knows no tools.
    *("--chat-template-file", Path(__file__).with_name("tools.jinja")),
)
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
SEARCH = {"type": "function", "function": {"name": "search", "parameters": QUERY}}


class Answer(NamedTuple):
    events: list[bytes]
    times: list[float]  # The server's CPU seconds at each, which leave out other programs' load.


def request(prompt):
    """The path and the body."""
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": prompt.text},
    ]
    if prompt.kind == "responses":
        return "/v1/responses", {"input": messages, "stream": True, "max_output_tokens": RUNAWAY}
    body = {"messages": messages, "stream": True, "max_tokens": RUNAWAY, "seed": 1}
    if prompt.kind == "tool":
        messages[1:1] = [*_example("painting a fence"), *_example("tuning a guitar")]
        body |= {"tools": [SEARCH], "tool_choice": "required", "temperature": 0}
    return "/v1/chat/completions", body


def _example(subject):
    """A model this small calls a tool only after it has seen that done."""
    call = {"name": "search", "arguments": json.dumps({"query": f"advice on {subject}"})}
    return [
        {"role": "user", "content": FORMS["tool"].format(subject)},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
    ]


def answers(prompts):
    """Each prompt's answer. Only those that are not cached are generated."""
    if missing := [prompt for prompt in prompts if not _path(prompt).exists()]:
        print(f"generating {len(missing)} answers", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        with llama.serve(FLAGS) as origin, ThreadPoolExecutor(SLOTS) as threads:
            [pid] = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            clock = _cpu_clock(int(pid))
            with httpx.Client(base_url=origin, trust_env=False, timeout=None) as http:
                list(threads.map(lambda prompt: _record(http, clock, prompt), missing))
    recorded = (json.loads(_path(prompt).read_bytes()) for prompt in prompts)
    return [Answer([event.encode() for event in events], times) for events, times in recorded]


def _path(prompt):
    return CACHE / hashlib.sha256(json.dumps(request(prompt)).encode()).hexdigest()


def _cpu_clock(pid):
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value


def _record(http, clock, prompt):
    path, body = request(prompt)
    events, times, rest = [], [], b""
    with http.stream("POST", path, json=body) as response:
        for piece in response.raise_for_status().iter_bytes():
            *whole, rest = (rest + piece).split(b"\n\n")
            events += [event.decode() + "\n\n" for event in whole]
            times += [time.clock_gettime(clock)] * len(whole)
    if not events[-1].startswith(("data: [DONE]", "event: response.completed")):
        raise RuntimeError(f"the model did not finish its answer to: {prompt.text}")
    part = _path(prompt).with_suffix(".part")
    part.write_text(json.dumps([events, times]))
    part.rename(_path(prompt))
