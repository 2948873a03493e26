"""Anyone can tell which of llama.cpp's slots a request got, since others then wait behind it."""

import pytest

from servers import real

pytestmark = pytest.mark.parametrize("server", ["llama.cpp"], indirect=True)


def test_the_slot_that_a_request_gets_does_not_depend_on_what_others_asked(server):
    def run(token, **place):
        asked = {"prompt": [token] * 20, "n_predict": 1, "temperature": 0, **place}
        return server.http.post("/completion", json=asked).raise_for_status().json()["id_slot"]

    def slot_for(guess):
        for slot in range(real.SLOTS):
            assert run(100 + slot, id_slot=slot) == slot
        return run(guess)

    assert len({slot_for(100 + slot) for slot in range(real.SLOTS)}) == 1
