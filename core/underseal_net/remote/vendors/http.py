"""Requests to one vendor: bounded in time and size, and withheld while it asks for quiet."""

from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz

from underseal_core.errors import NetworkError, TooLarge
from underseal_net.fetch import USER_AGENT, Fetched, Fetcher, Unanswered

Clock = Callable[[], float]

_TIMEOUT = 30
_MAX_ANSWER = 4 << 20
_DEFAULT_QUIET, _LONGEST_QUIET = 10, 3600


class Throttled(NetworkError):
    """A vendor asked to be left alone for `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Vendor:
    def __init__(self, name: str, fetcher: Fetcher, clock: Clock) -> None:
        self._name = name
        self._fetcher = fetcher
        self._clock = clock
        self._quiet_until = 0.0

    async def fetch(self, url: str, json: bytes | None = None) -> Fetched:
        """Sends a GET, or a POST of `json`. Raises `NetworkError` unless the status is 200."""
        headers = [USER_AGENT, ("accept-encoding", "identity")]
        if json is not None:
            headers.append(("content-type", "application/json"))
        if self._clock() < self._quiet_until:
            raise self._throttled()
        try:
            answer = await self._fetcher.fetch(
                url, limit=_MAX_ANSWER, seconds=_TIMEOUT, headers=headers, body=json
            )
        except Unanswered as error:
            raise NetworkError(f"{self._name} did not answer ({error.reason})") from None
        except TooLarge:
            message = f"{self._name} answered with more than {_MAX_ANSWER:,} bytes"
            raise NetworkError(message) from None
        status, retry_after = answer.status, answer.headers.get("retry-after", "")
        if status == 429 or (status == 503 and retry_after):
            now = self._clock()
            self._quiet_until = now + max(1, min(_seconds(retry_after, now), _LONGEST_QUIET))
            raise self._throttled()
        if status != 200:
            raise NetworkError(f"{self._name} answered with status {status}")
        return answer

    def _throttled(self) -> Throttled:
        message = f"{self._name} asks for fewer requests"
        return Throttled(message, self._quiet_until - self._clock())


def _seconds(retry_after: str, now: float) -> float:
    """Reads Retry-After, which is a number of seconds or a date (RFC 9110, section 10.2.3)."""
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - now
    return float(retry_after) if retry_after.isdecimal() else _DEFAULT_QUIET
