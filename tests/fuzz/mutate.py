"""Mutations that libFuzzer lacks: its own rarely leave JSON valid, or make anything very long."""

import json
import random
from contextlib import suppress

_VALUES = json.loads(
    r"""[null, true, false, 0, -1, 1, 0.5, 1e300, 4294967296, 18446744073709551616,
    "", "a", "\u0000", "\r\n", "\u001b[2J", "\u00e9", "\ud800", "AA==", [], [[]], [null], {}]"""
)
_TEXTS = [rb"\U00110000", rb"\u001b", rb"\ud800", b"9" * 4301, "\ufeff".encode(), "\u2028".encode()]


def mutate(data, max_size, seed, mutate_bytes, words):
    chance = random.Random(seed)
    roll = chance.random()
    if roll < 0.4:
        with suppress(ValueError, RecursionError):
            return _in_json(data, chance, mutate_bytes, words)[:max_size]
    if roll > 0.98 and data:
        at = chance.randrange(len(data))
        run = data[at : at + chance.randint(1, 8)] * chance.choice((3, 70, 300, 1100, 4400))
        if roll > 0.99:
            run = chance.choice(_TEXTS)
        return (data[:at] + run + data[at:])[:max_size]
    return mutate_bytes(data, max_size)


def _in_json(data, chance, mutate_bytes, words):
    """Changes one value of a JSON document somewhere in `data`."""
    text = data.decode("latin-1")
    starts = [at for at in map(text.find, ['{"', '[["', "[{"]) if at >= 0]
    start = min(starts)
    if (later := text.find(' {"', chance.randrange(len(text)))) > 0 and "\n" in text:
        start = later + 1
    document, end = json.JSONDecoder().raw_decode(text, start)
    places = list(_places(document))
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    copied = json.loads(json.dumps(other[other_key]))
    match chance.randrange(8 if words else 5):
        case 0:
            del holder[key]
        case 1:
            holder[key] = copied
        case 2 if isinstance(holder, dict):
            holder[str(other_key)] = copied
        case 3 if isinstance(value := holder[key], str):
            raw = value.encode("latin-1", "replace")
            holder[key] = mutate_bytes(raw, len(raw) + 16).decode("latin-1")
        case 5 | 6 if isinstance(holder, dict):
            holder[chance.choice(words)] = chance.choice([copied, *_VALUES])
        case 7:
            holder[key] = chance.choice(words)
        case _:
            holder[key] = chance.choice(_VALUES)
    return data[:start] + json.dumps(document).encode() + data[end:]


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
