"""Requests to one vendor: bounded in time and size, and withheld while it asks for quiet."""

import asyncio
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

import httpx

from underseal_core.errors import NetworkError

Clock = Callable[[], float]

_TIMEOUT = 30
_MAX_ANSWER = 4 << 20
_DEFAULT_QUIET, _LONGEST_QUIET = 10, 3600


class Throttled(NetworkError):
    """A vendor asked to be left alone for `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Answer(NamedTuple):
    body: bytes
    headers: httpx.Headers


class Vendor:
    def __init__(self, name: str, client: httpx.AsyncClient, clock: Clock) -> None:
        self._name = name
        self._client = client
        self._clock = clock
        self._quiet_until = 0.0

    async def get(self, url: str) -> Answer:
        return await self._send(httpx.Request("GET", url))

    async def post_json(self, url: str, body: bytes) -> Answer:
        headers = {"content-type": "application/json"}
        return await self._send(httpx.Request("POST", url, headers=headers, content=body))

    async def _send(self, request: httpx.Request) -> Answer:
        if self._clock() < self._quiet_until:
            raise self._throttled()
        request.headers.update({"accept-encoding": "identity", "user-agent": "underseal"})
        try:
            async with asyncio.timeout(_TIMEOUT):
                response = await self._client.send(request, stream=True)
                try:
                    return await self._read(response)
                finally:
                    await response.aclose()
        except (httpx.HTTPError, OSError) as error:
            raise NetworkError(f"{self._name} did not answer ({type(error).__name__})") from None

    async def _read(self, response: httpx.Response) -> Answer:
        status, retry_after = response.status_code, response.headers.get("retry-after", "")
        if status == 429 or (status == 503 and retry_after):
            now = self._clock()
            self._quiet_until = now + max(1, min(_seconds(retry_after, now), _LONGEST_QUIET))
            raise self._throttled()
        if status != 200:
            raise NetworkError(f"{self._name} answered with status {status}")
        body = bytearray()
        async for piece in response.aiter_raw():  # Raw, so that nothing is ever decompressed.
            body += piece
            if len(body) > _MAX_ANSWER:
                raise NetworkError(f"{self._name} answered with more than {_MAX_ANSWER:,} bytes")
        return Answer(bytes(body), response.headers)

    def _throttled(self) -> Throttled:
        message = f"{self._name} asks for fewer requests"
        return Throttled(message, self._quiet_until - self._clock())


def _seconds(retry_after: str, now: float) -> float:
    """RFC 9110, section 10.2.3: a number of seconds or a date."""
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - now
    return float(retry_after) if retry_after.isdecimal() else _DEFAULT_QUIET
