"""The limits in docs/limits.md are those of the code."""

import re

from support.data import ROOT
from underseal import _options
from underseal._session import relay, selection, verification
from underseal_core.bhttp import decoder
from underseal_core.cover import unshaper
from underseal_core.ohttp import framing
from underseal_core.protocol import constants, manifest
from underseal_core.verify import node
from underseal_gateway.backends import slots
from underseal_gateway.evidence import challenges, keys, log, quoter
from underseal_gateway.request import admission, intake, memory, model_answer
from underseal_gateway.request.fitting import images, ranges, texts, work

UNITS = {"": 1, "s": 1, "min": 60, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def stated(heading):
    section = (ROOT / "docs/limits.md").read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| ([\d,]+) ?(\w*) \|", section)
    return {what: int(number.replace(",", "")) * UNITS[unit] for what, number, unit in rows}


def test_the_gateways_limits():
    assert stated("Gateway") == {
        "a sealed request": constants.MAX_SEALED_REQUEST,
        "plaintext in one chunk": framing.MAX_CHUNK,
        "chunks in a request": framing.MAX_CHUNKS,
        "pieces of the inner request's content": decoder.MAX_PIECES,
        "a sealed challenge": intake.MAX_CHALLENGE,
        "the inner request's head and trailers": decoder.MAX_HEAD,
        "the inner request's fields": decoder.MAX_FIELDS,
        "memory for all requests and answers": memory.MAX_BUFFERED,
        "challenges waiting for a quote": challenges.MAX_WAITING,
        "answers that one request asks for": ranges.MAX_BATCH,
        "a conversation's messages, parts and calls": work.MAX_TURNS,
        "a prompt's bytes, once for each answer or document": work.MAX_READ,
        "`[`, `{` and `<` in one prompt, except on vLLM": texts.MAX_BRACKETS,
        "JSON keys in it": texts.MAX_KEYS,
        "pixels in a request's images, except on vLLM": images.MAX_PIXELS,
        "answers with DRY or a grammar (on vLLM, prompts with a format)": work.MAX_SET_UPS,
        "entries in the log, whose hashes it keeps": log.MAX_SIZE_FOLLOWED,
        "taking a quote": quoter.QUOTE_TIMEOUT,
        "prompts in one server's queue": slots.MAX_QUEUE,
        "a model's silence, queueing included": model_answer.MAX_SILENCE,
        "a stream's waits for its reader, if others need its slot": admission.MAX_LAG,
        "an unstreamed or held answer": constants.MAX_WHOLE_ANSWER,
        "a streamed answer": constants.MAX_STREAMED_ANSWER,
        "requests remembered for one set of keys": keys.MAX_REMEMBERED,
        "age of the newest key": keys.ROTATE_AFTER,
        "age of any key": keys.LIFETIME,
    }
    assert f"The first {memory.FREE >> 10} KiB of each" in (ROOT / "docs/limits.md").read_text()


def test_the_clients_limits():
    assert stated("Client") == {
        "silence from the relay": relay.SILENCE_TIMEOUT,
        "a whole challenge": verification.CHALLENGE_TIMEOUT,
        "evidence, or a tile of the log": constants.MAX_EVIDENCE,
        "a roster": manifest.MAX_ROSTER,
        "age of verified evidence": node.MAX_EVIDENCE_AGE,
        "waiting for an answer, or its next data": _options.DEFAULT_TIMEOUT,
        "a covered answer, decoded": unshaper.MAX_ANSWER,
        "an unstreamed answer, with its filler": 2 * constants.MAX_WHOLE_ANSWER,
        "a streamed answer, with its filler": 2 * constants.MAX_STREAMED_ANSWER,
        "waiting for a relay that is down": relay.OUTAGE,
        "silence before an answer begins": relay.HUNG,
        "waiting for a service's only node to restart": selection.RESTART_WAIT,
    }
