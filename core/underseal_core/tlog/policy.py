"""C2SP tlog-policy: the logs that are trusted, their witnesses, and how many must cosign."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from underseal_core.errors import ConfigError, FormatError
from underseal_core.tlog import keys
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import Verifier
from underseal_core.tlog.note import Note
from underseal_core.tlog.text import decimal

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class Party(NamedTuple):
    key: Verifier
    url: str | None = None


class Group(NamedTuple):
    threshold: int
    members: tuple[str, ...]


@dataclass(frozen=True)
class LogPolicy:
    logs: tuple[Party, ...]
    witnesses: Mapping[str, Party]
    groups: Mapping[str, Group]  # Each comes after its members.
    quorum: str | None

    def open_checkpoint(self, note: Note) -> Checkpoint:
        """Returns the checkpoint after checking the log's signature, but no witness's."""
        for log in self.logs:
            if log.key.line(note):
                return log.key.open_checkpoint(note)
        raise FormatError("the checkpoint is not signed by a log that the policy names")

    def cosignatures(self, note: Note) -> dict[str, int]:
        """Returns when each witness cosigned. One bad line by a known key fails the whole note."""
        witnesses = self.witnesses.items()
        return {name: key.verify(note) for name, (key, _) in witnesses if key.line(note)}

    def quorum_time(self, times: Mapping[str, int]) -> int | None:
        """Returns the latest time since which a quorum has cosigned, or None if none has."""
        if self.quorum is None:
            return 0
        met = dict(times)
        for name, (threshold, members) in self.groups.items():
            votes = sorted(met[member] for member in members if member in met)
            if len(votes) >= threshold:
                met[name] = votes[-threshold]
        return met.get(self.quorum)

    def splits(self, honest: Mapping[str, str]) -> bool:
        """Whether two quorums can have no honest witness in common, and so cosign two histories.

        `honest` gives each such witness's operator. A group of one operator's keys is one witness.
        """
        both = self.witnesses.keys() - honest.keys()  # What can count on both sides.
        for name, (threshold, members) in self.groups.items():
            operators = set(map(honest.get, members))
            one = len(operators) == 1 and None not in operators
            if not one and 2 * threshold <= len(members) + len(both.intersection(members)):
                both.add(name)
        return self.quorum is None or self.quorum in both


def parse(text: str) -> LogPolicy:
    draft = _Draft()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if _CONTROL.search(line):
                raise FormatError("it holds a control character, such as a carriage return")
            draft.add(re.findall(r"[^ \t]+", line))
        except FormatError as error:
            raise ConfigError(f"line {number} of the log policy: {error}") from None
    if len(draft.quorums) != 1:
        raise ConfigError("the log policy needs exactly one `quorum` line")
    return LogPolicy(tuple(draft.logs), draft.witnesses, draft.groups, draft.quorums[0])


@dataclass
class _Draft:
    logs: list[Party] = field(default_factory=list)
    witnesses: dict[str, Party] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    quorums: list[str | None] = field(default_factory=list)
    members: set[str] = field(default_factory=set)
    public_keys: set[tuple[str, bytes]] = field(default_factory=set)

    def add(self, fields: list[str]) -> None:
        match fields:
            case ["log", vkey, *url] if len(url) <= 1:
                self.logs.append(Party(self._new_key("log", keys.parse_log_key(vkey)), *url))
            case ["witness", name, vkey, *url] if len(url) <= 1:
                key = self._new_key("witness", keys.parse_witness_key(vkey))
                self.witnesses[self._new_name(name)] = Party(key, *url)
            case ["group", name, threshold, *members] if members:
                group = Group(_threshold(threshold, members), tuple(map(self._member, members)))
                self.groups[self._new_name(name)] = group
            case ["quorum", name]:
                self.quorums.append(None if name == "none" else self._defined(name))
            case [first, *_] if not first.startswith("#"):
                raise FormatError(
                    "expected `log VKEY [URL]`, `witness NAME VKEY [URL]`, "
                    "`group NAME NUMBER|any|all MEMBER...` or `quorum NAME`"
                )

    def _new_key(self, role: str, key: Verifier) -> Verifier:
        if (role, key.public) in self.public_keys:
            raise FormatError(f"another {role} has the same public key")
        self.public_keys.add((role, key.public))
        return key

    def _new_name(self, name: str) -> str:
        if name == "none" or name in self.witnesses or name in self.groups:
            raise FormatError(f"the name {name!r} is taken")
        return name

    def _defined(self, name: str) -> str:
        if name not in self.witnesses and name not in self.groups:
            raise FormatError(f"no earlier line defines {name!r}")
        return name

    def _member(self, name: str) -> str:
        if self._defined(name) in self.members:
            raise FormatError(f"{name!r} is a member twice, and would vote twice")
        self.members.add(name)
        return name


def _threshold(word: str, members: list[str]) -> int:
    named = {"any": 1, "all": len(members)}
    threshold = named.get(word) or decimal(word.encode(errors="replace"), "the threshold")
    if not 1 <= threshold <= len(members):
        raise FormatError(f"the threshold must be from 1 to {len(members)}, the number of members")
    return threshold
