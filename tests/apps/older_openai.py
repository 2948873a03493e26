"""Run by an interpreter whose `openai` is built on httpx. It takes a service file."""

import asyncio
import sys
from importlib.util import find_spec

import openai

import underseal

ASK = {"model": "stand-in", "messages": [{"role": "user", "content": "marmalade"}]}


def blocking(ai):
    assert isinstance(ai, openai.OpenAI)
    assert underseal.client_of(ai).verify().ok
    assert "marmalade" in ai.responses.create(model="stand-in", input="marmalade").output_text
    stream = ai.chat.completions.create(**ASK, stream=True)
    assert underseal.receipt(stream).node == "node-1"
    assert "marmalade" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    try:
        ai.with_options(timeout=99).chat.completions.create(**ASK | {"model": "other"})
    except underseal.VerificationError as error:
        print(error.check)


async def suspending(ai):
    raw = await ai.chat.completions.with_raw_response.create(**ASK)
    assert underseal.receipt(raw).node == "node-1"
    assert "marmalade" in raw.parse().choices[0].message.content
    try:
        await ai.chat.completions.create(**ASK | {"model": "other"})
    except underseal.VerificationError as error:
        print(error.check)
    await ai.close()


assert find_spec("httpx2") is None
print(openai.__version__)
blocking(underseal.openai_client(sys.argv[1]))
asyncio.run(suspending(underseal.async_openai_client(sys.argv[1])))
