import base64
import struct

import underseal
from support.service import chat, prompts


def test_an_app_gets_the_form_that_it_asked_for_and_the_model_cannot_tell_which(shared):
    with underseal.Client(shared.service) as client:

        def vector(**more):
            asked = {"model": chat()["model"], "input": "a", **more}
            return client.post("/v1/embeddings", json=asked).json()["data"][0]["embedding"]

        floats = list(struct.unpack("<16f", base64.b64decode(vector(encoding_format="base64"))))
        assert vector() == vector(encoding_format="float") == floats
        assert len(set(prompts(shared)[-3:])) == 1
        assert b"base64" in prompts(shared)[-1]
