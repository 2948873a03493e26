"""What agents send back of earlier turns reaches llama.cpp in a form that it takes."""

import underseal
from support import llama
from support.llama import MODEL
from underseal_sandbox import Sandbox

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
RESPONSE = {"model": MODEL, "input": QUESTION, "max_output_tokens": 7, "temperature": 0}

backend = llama.llama


def test_what_agents_send_back(backend):
    with (
        Sandbox(backend=backend, model=MODEL) as sandbox,
        underseal.openai_client(sandbox.service) as ai,
    ):
        *_, ended = ai.responses.create(**RESPONSE, stream=True)
        first = ended.response
        again = ai.responses.create(**RESPONSE, previous_response_id=first.id)
        items = [
            {"type": "additional_tools", "role": "developer", "tools": []},
            *QUESTION,
            {"type": "reasoning", "summary": []},
            {"type": "item_reference", "id": first.output[0].id},
            *QUESTION,
        ]
        referred = ai.responses.create(**RESPONSE | {"input": items})
        assert referred.usage.input_tokens == again.usage.input_tokens > first.usage.input_tokens
        thought = {"role": "assistant", "content": [{"type": "reasoning", "reasoning": "Hm."}]}
        assert ai.chat.completions.create(
            model=MODEL, max_tokens=1, messages=[*QUESTION, thought, *QUESTION]
        )
