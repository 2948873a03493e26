"""How a check says that something is not valid at this time.

It cannot tell stale evidence from a wrong clock, so every such message gives both times.
"""

from datetime import UTC, datetime

from underseal_core.errors import Check, VerificationError

WARNING_TIME = 14 * 86400  # How long before an expiry every command and alert tells of it.

_LAST = 253402300799  # The end of the year 9999.


class Expired(VerificationError):
    """A check failed on something whose time of validity is over."""


def rfc3339(time: int) -> str:
    """Formats a time. A peer may name any, so one that no calendar has is shown as the nearest."""
    return datetime.fromtimestamp(min(max(time, 0), _LAST), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def by_the_clock(now: int) -> str:
    """Returns the words that end every message about a date: what this device's clock says."""
    return f", and it is {rfc3339(now)} by this device's clock, which may be wrong"


def untimely(what: str, start: int, end: int, check: Check, now: int) -> VerificationError | None:
    """Says why `what`, valid from `start` until before `end`, is not valid now."""
    if now < start:
        reason = f"{what} is not valid until {rfc3339(start)}{by_the_clock(now)}"
        return VerificationError(check, reason)
    if now >= end:
        return Expired(check, f"{what} expired at {rfc3339(end)}{by_the_clock(now)}")
    return None


def require_current(what: str, start: int, end: int, check: Check, now: int) -> None:
    if error := untimely(what, start, end, check, now):
        raise error


def expiry_warning(what: str, end: int, now: int) -> str | None:
    """Says that `what` expires within `WARNING_TIME`, or has expired."""
    if now >= end:
        return f"{what} expired at {rfc3339(end)}"
    if end - now > WARNING_TIME:
        return None
    days = (end - now) // 86400
    left = f"{days} days" if days > 1 else "under 2 days"
    return f"{what} expires in {left}, at {rfc3339(end)}"
