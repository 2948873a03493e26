"""A large request is held only a few times over."""

import json
import tracemalloc

import pytest

from underseal_core import minimal
from underseal_core.ohttp import hpke
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol.manifest import Model
from underseal_core.verify import node

SIZE = 4 << 20
PROSE = 'A "line" for Zoë 🦭\n' * (SIZE // 26)
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * SIZE}}]


@pytest.mark.parametrize(("content", "copies"), [(PROSE, 1), (IMAGE, 3)], ids=["prose", "image"])
def test_sealing_makes_few_copies_of_a_body(content, copies):
    asked = {"model": "m", "messages": [{"role": "user", "content": content}]}
    body, key = json.dumps(asked, ensure_ascii=False).encode(), GatewayKey.generate(1, hpke.XWING)
    tracemalloc.start()
    try:
        call = minimal.parse("POST", "/v1/chat/completions", [], body)
        fields, pieces = call.in_pieces(Model("m", "0" * 64, "vllm"))
        sealed, _ = node._seal(key.config, "POST", call.path, fields, *pieces)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(body) < len(sealed) < peak < (copies + 0.6) * len(body)
