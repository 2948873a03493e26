"""What an edit to the service file's witnesses would do."""

from collections.abc import Iterator

from underseal_core.protocol.service import LogTrust
from underseal_core.verify.witnesses import policy_of


def harms(accepted: LogTrust | None, edited: LogTrust) -> Iterator[str]:
    """Says what speaks against going from the `accepted` rules to the `edited` ones."""
    if accepted and accepted.policy == edited.policy:
        return
    new = policy_of(edited)
    if new.splits({name: party.key.name for name, party in new.witnesses.items()}):
        yield (
            "the quorum is no majority, so two quorums with no witness in common could cosign "
            "two different logs"
        )
    if accepted:
        old, asked = policy_of(accepted), {party.key for party in new.witnesses.values()}
        kept = [name for name, party in old.witnesses.items() if party.key in asked]
        if old.quorum_time(dict.fromkeys(kept, 1)) is None:
            yield (
                "too few of the earlier witnesses are left, so every app with the earlier service "
                "file would stop; keep their `witness` lines until it is out of use"
            )
