"""What a service file demands of a checkpoint: its one log, and a quorum of recent cosignatures."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from underseal_core.dates import by_the_clock, rfc3339
from underseal_core.errors import ConfigError, FormatError
from underseal_core.protocol.service import LogTrust
from underseal_core.tlog import policy
from underseal_core.tlog.keys import Verifier, parse_witness_key
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import LogPolicy

CLOCK_SKEW = 300  # How far a witness's clock may be ahead of ours, in seconds.
LONGEST_MAX_AGE = 86400  # For an app that does not trust the publisher.
# The witnesses of Sigsum's policy sigsum-generic-2025-1. docs/release-log.md gives the source.
PUBLIC = (
    "witness.glasklar.is+90ad80e6+BLIQbbkGXsl/JeCcGIOSFnUabibY7YtB5IWlY9PRSYU2",
    "witness.mullvad.net+0e35d04d+BBXW0BQVQyR7dLqzwQdjctnIlPYZw3bWSymqMSzAD2Gt",
    "tillitis.se/tillitis-witness-1+9246694a+BAdr6MnufqYJFvDfNgjJRddzAILss3dJ2tLJ7TOf6ncM",
)


class Quorum(NamedTuple):
    since: int  # When it was last met.
    expires: int  # The last second at which it holds.
    summary: str


@lru_cache(maxsize=16)
def policy_of(trust: LogTrust) -> LogPolicy:
    parsed = policy.parse(trust.policy)
    if len(parsed.logs) != 1:
        # Two logs have no common order, so a release revoked in one could live on in the other.
        raise ConfigError("the log policy needs exactly one `log` line")
    if parsed.quorum is None:
        raise ConfigError(
            "the log policy says `quorum none`, but only witnesses show that a checkpoint is "
            "recent, so no revocation would ever take effect; name a witness or a group"
        )
    for name in trust.own_witnesses:
        if name not in parsed.witnesses:
            raise ConfigError(
                f"own_witnesses names {name!r}, which is no witness in the log policy"
            )
    return parsed


def quorum(note: Note, trust: LogTrust, now: int) -> Quorum:
    """Raises `FormatError` unless the recent cosignatures alone make a quorum."""
    rules = policy_of(trust)
    times = rules.cosignatures(note)
    oldest = max(now - trust.max_age, 1)  # The time 0 claims no freshness.
    recent = {name: time for name, time in times.items() if oldest <= time <= now + CLOCK_SKEW}
    since = rules.quorum_time(recent)
    if since is None:
        raise FormatError(_shortfall(rules, times, trust, now))
    names = [name for name in recent if name not in trust.own_witnesses]
    if own := len(recent) - len(names):
        names.append(f"{own} of the publisher's own witnesses (not independent)")
    summary = f"cosigned by {', '.join(names)}"
    if rules.quorum_time(dict.fromkeys(trust.own_witnesses, now)) is not None:
        summary += "; the publisher alone can make a quorum"
    return Quorum(since, since + trust.max_age, summary)


def ever_met(note: Note, trust: LogTrust) -> bool:
    """Whether the cosignatures make a quorum, however old they are."""
    rules = policy_of(trust)
    try:
        return rules.quorum_time(rules.cosignatures(note)) is not None
    except FormatError:
        return False


def _shortfall(rules: LogPolicy, times: Mapping[str, int], trust: LogTrust, now: int) -> str:
    since = rules.quorum_time(times)
    if since is None:
        return f"too few witnesses cosigned the checkpoint (it has {', '.join(times) or 'none'})"
    if since < max(now - trust.max_age, 1):
        reason = f"the checkpoint went stale at {rfc3339(since + trust.max_age + 1)}"
    else:
        reason = f"the checkpoint was cosigned in the future, at {rfc3339(max(times.values()))}"
    return reason + by_the_clock(now)


def publisher_could(trust: LogTrust, named: Iterable[Verifier] = ()) -> str | None:
    """Says what the publisher alone could do under these rules, if anything.

    A witness is independent if it is public or the app has `named` it. What the service file calls
    its own does not count, since the publisher writes that file.
    """
    rules = policy_of(trust)
    known = {(key.kind, key.public) for key in (*map(parse_witness_key, PUBLIC), *named)}
    others = [name for name, (k, _) in rules.witnesses.items() if (k.kind, k.public) not in known]
    if rules.quorum_time(dict.fromkeys(others, 1)) is not None:
        return (
            "the log's quorum can be met with no witness that this app knows to be independent, "
            "so the publisher could show it a release that nobody else sees"
        )
    if rules.splits({name: name for name in rules.witnesses.keys() - others}):
        return (
            "the log can have two quorums that share no witness that this app knows to be "
            "independent, so the publisher could show it a release that nobody else sees"
        )
    if trust.max_age > LONGEST_MAX_AGE:
        return (
            f"cosignatures count for {trust.max_age:,} seconds, which is over a day, so the "
            "publisher could keep a revocation from this app for that long"
        )
    return None
