"""One conversation on a real model, with a cache, beside the same server asked directly."""

import json
import statistics
import time
from collections.abc import Iterator
from functools import partial

import httpx

import underseal
from cost import model
from cost.measure import Row, require
from cost.rig import Rig, service_file
from support import llama

TURN = 10
_ANSWER = 8  # Tokens.
_RULE = "Rule {}: the keeper writes the weather and each passing ship in the log before dawn. "
_SERVER = ("--parallel", "2", "--ctx-size", "8192", "--metrics")
_CACHING = ("--cache-prompt", "--slot-prompt-similarity", "0.1")  # llama.cpp's defaults.


class _Talk:
    def __init__(self, client: httpx.Client, server: httpx.Client, rules: int) -> None:
        self._client, self._server = client, server
        self._messages = [{"role": "system", "content": "".join(map(_RULE.format, range(rules)))}]

    def turn(self) -> tuple[float, float]:
        """Returns the seconds until the first token, and the tokens that the server has read."""
        text = f"Tell me about rule {len(self._messages)}, and why a keeper might forget it."
        self._messages.append({"role": "user", "content": text})
        asked = {"model": llama.MODEL, "messages": self._messages, "max_tokens": _ANSWER}
        asked |= {"temperature": 0, "stream": True}
        began, first, answer = time.monotonic(), 0.0, ""
        with self._client.stream("POST", model.PATH, json=asked) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    for choice in json.loads(line.removeprefix("data: "))["choices"]:
                        answer += choice["delta"].get("content") or ""
                    if answer and not first:
                        first = time.monotonic() - began
        require(answer, "no token came")
        self._messages.append({"role": "assistant", "content": answer})
        lines = self._server.get("/metrics").text.splitlines()
        (read,) = (line for line in lines if line.startswith("llamacpp:prompt_tokens_total"))
        return first, float(read.split()[1])


def conversation(rig: Rig) -> Iterator[Row]:
    """A system prompt of about 2,000 tokens. The time is the median of turns 8 to 12."""
    # llama.cpp can close a connection just as it is used again.
    http = partial(httpx.Client, trust_env=False, timeout=600, headers={"connection": "close"})
    with (
        llama.serve((*llama.PRIVATE, *_SERVER)) as ours,
        llama.serve((*llama.PRIVATE, *_SERVER, *_CACHING)) as theirs,
        rig.new_service(backend=ours, model=llama.MODEL, slots=2) as service,
        underseal.Client(service_file(service), cache=True) as sealed,
        http(base_url=ours) as behind,
        http(base_url=theirs) as direct,
    ):
        talks = _Talk(sealed, behind, rig.scaled(96)), _Talk(direct, direct, rig.scaled(96))
        last, around = (2, 0) if rig.quick else (TURN, 2)
        # They take turns, so that both meet the same noise.
        turns = list(zip(*([t.turn() for t in talks] for _ in range(last + around)), strict=True))
    read = [each[last - 1][1] for each in turns]
    first = [statistics.median(at for at, _ in each[last - 1 - around :]) for each in turns]
    peer = "direct, with its cache"
    yield Row("llama.cpp, read in ten turns", read[0], peer, read[1], 1.1, unit="tokens")
    yield Row("llama.cpp, first token at turn ten", first[0], peer, first[1], 1.1)
