"""Streams a chat completion as plain text."""

import codecs
import json
from collections.abc import Callable, Iterator

import httpx
import msgspec

from underseal_core.errors import ConfigError, Error, FormatError

Message = dict[str, str]


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Problem(msgspec.Struct):
    message: str = "no reason given"


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    error: _Problem | str | None = None

    def reason(self) -> str:
        return self.error.message if isinstance(self.error, _Problem) else str(self.error)


def require_text(prompt: str) -> None:
    if not prompt.strip():
        raise ConfigError("the prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ConfigError("the prompt is not UTF-8 text") from None


def choose_model(listing: httpx.Response, named: str | None = None) -> str:
    """Returns the named model if `/v1/models` lists it, or with no name the first."""
    names: list[str] = [entry["id"] for entry in listing.json()["data"]]
    if not names:
        raise Error("this service has no model now")
    if named and named not in names:
        raise ConfigError(f"this service has no model {named!a}; use one of: {', '.join(names)}")
    return named or names[0]


def stream(
    client: httpx.Client,
    model: str,
    messages: list[Message],
    ended: Callable[[str], object] = lambda _: None,
) -> Iterator[str]:
    """Yields the answer's text, and tells `ended` why the model stopped."""
    request = {"model": model, "messages": messages, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=request) as response:
        if response.is_error:
            try:
                reason = _parse(response.read()).reason()
            except FormatError:
                reason = response.reason_phrase
            raise Error(f"the request was refused with status {response.status_code}: {reason!a}")
        # The gateway passes on whole events. Text lines would also end at U+2028 and the like.
        pending = b""
        # JSON's escapes are UTF-16, and a server may split a pair of them between two events.
        pairs = codecs.getincrementaldecoder("utf-16-le")("replace")
        for piece in response.iter_bytes():
            *lines, pending = (pending + piece).split(b"\n")
            for line in lines:
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data != b"[DONE]":
                    event = _parse(data)
                    if event.error:
                        raise Error(f"the model server failed: {event.reason()!a}")
                    if event.choices and (why := event.choices[0].finish_reason):
                        ended(why)
                    text = "".join(choice.delta.content or "" for choice in event.choices or ())
                    yield pairs.decode(text.encode("utf-16-le", "surrogatepass"))
        if unpaired := pairs.decode(b"", final=True):
            yield unpaired


def _parse(data: bytes) -> _Event:
    try:
        return msgspec.convert(json.loads(data), _Event)  # As lenient as the official SDKs.
    except (msgspec.ValidationError, ValueError, RecursionError):
        raise FormatError("the model server's answer is not a chat completion") from None
