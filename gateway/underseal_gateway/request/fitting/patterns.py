"""Reads a regular expression in one pass, and writes it again in the few forms that servers take.

What comes out has only characters, classes, plain groups, `|` and greedy repeats.
"""

import re
from functools import cached_property
from typing import NamedTuple

from underseal_gateway.request.fitting import language
from underseal_gateway.request.fitting.compilers import Budget, Compiler, unsupported
from underseal_gateway.request.fitting.language import LAST, MAX_NESTING, Language, Ranges, all_but

_DIGIT = [(48, 57)]
_WORD = [(48, 57), (65, 90), (95, 95), (97, 122)]
_SPACE = [(9, 13), (32, 32)]
_CLASSES = {"d": _DIGIT, "w": _WORD, "s": _SPACE}
_CLASSES |= {name.upper(): all_but(ranges) for name, ranges in _CLASSES.items()}
_CONTROLS = dict(zip("tnvfr", range(9, 14), strict=True))
_DOT = all_but([(10, 10), (13, 13)])
# What a JSON string holds only after a backslash, and the letter that then stands for it.
_ESCAPED = {34: '"', 92: "\\", 8: "b", 9: "t", 10: "n", 12: "f", 13: "r"}
_NOT_PLAIN = [(0, 31), (34, 34), (92, 92)]

_opening = re.compile(r"\((\?:|\?P?<[A-Za-z_]\w{0,63}>)?").match
_hex = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4}))").match
COUNT = r"[*+?]|\{([0-9]{1,9})(,([0-9]{0,9}))?\}"
_count = re.compile(COUNT).match


class Part(NamedTuple):
    text: str
    language: Language


def in_schema(pattern: str, compiler: Compiler, budget: Budget) -> str:
    """Rewrites a schema's `pattern`, which may match anywhere unless it has `^` and `$`.

    Servers match it against the string's JSON text, so a quote in it gets a backslash.
    """
    return f"^{_rewritten(pattern, compiler, budget, in_json=True)}$"


def whole(pattern: str, compiler: Compiler, budget: Budget) -> str:
    """Rewrites a pattern that a whole answer must match."""
    return _rewritten(pattern, compiler, budget, in_json=False)


def counts(found: re.Match[str]) -> tuple[int, int | None]:
    """Returns the least and the most of a match of `COUNT`."""
    if not found[1]:
        return int(found[0] == "+"), 1 if found[0] == "?" else None
    least = int(found[1])
    return least, (int(found[3]) if found[3] else None) if found[2] else least


def _rewritten(pattern: str, compiler: Compiler, budget: Budget, *, in_json: bool) -> str:
    budget.spend(len(pattern))
    reader = _Reader(pattern, in_json=in_json)
    part = reader.choice(0)
    if reader.at < len(pattern):
        raise unsupported("closes a group that it did not open; write `\\)` for a bracket")
    language.require_survivable(part.language, compiler)
    budget.spend(part.language.size // 16)
    return part.text


class _Reader:
    def __init__(self, pattern: str, *, in_json: bool) -> None:
        self.at = 0
        self._pattern = pattern
        self._in_json = in_json

    def choice(self, depth: int) -> Part:
        branches = [self._branch(depth)]
        while self._take("|"):
            branches.append(self._branch(depth))
        if depth or len(branches) > 1:
            return _group(branches)
        return branches[0]

    def _branch(self, depth: int) -> Part:
        parts, starts, ends = [], not depth and self._take("^"), False
        while self._next() not in ("", "|", ")"):
            if not depth and self._next(2) in ("$", "$|"):
                ends = self._take("$")
            else:
                parts.append(self._repeated(self._atom(depth)))
        if not depth and self._in_json and not (starts and ends):
            parts = [*[self._rest] * (not starts), *parts, *[self._rest] * (not ends)]
        measured = Language()
        for part in parts:
            measured = language.then(measured, part.language)
        return Part("".join(part.text for part in parts), measured)

    @cached_property
    def _rest(self) -> Part:
        dot = self._characters(_DOT)
        return Part(f"{dot.text}*", language.repeated(dot.language, 0, None))

    def _repeated(self, part: Part) -> Part:
        if not (found := _count(self._pattern, self.at)):
            return part
        self.at = found.end()
        self._take("?")  # A lazy repeat allows the same texts.
        least, most = counts(found)
        measured = language.repeated(part.language, least, most)
        if not measured.first:
            return Part("", measured)
        count = (
            f"{{{least},{most or ''}}}" if found[2] else f"{{{least}}}" if found[1] else found[0]
        )
        return Part(part.text + count, measured)

    def _atom(self, depth: int) -> Part:
        if found := _opening(self._pattern, self.at):
            self.at = found.end()
            if self._next() == "?":
                raise unsupported("has a lookaround or a flag, as in `(?=` or `(?i)`; remove it")
            if depth == MAX_NESTING:
                raise unsupported(f"nests groups over {MAX_NESTING} deep")
            part = self.choice(depth + 1)
            if not self._take(")"):
                raise unsupported("leaves a group open; write `\\(` for a bracket")
            return part
        if _count(self._pattern, self.at):
            raise unsupported("has a repeat with nothing before it; write `\\+` for a plus sign")
        if self._next() in ("^", "$", "{"):
            raise unsupported(
                "has `^` or `$` away from its ends, or a `{` that is no count; put `\\` before it"
            )
        if self._take("["):
            return self._characters(self._class())
        return self._characters(_DOT if self._take(".") else self._character())

    def _class(self) -> Ranges:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            members = self._character()
            if _single(members) and self._next() == "-" and self._next(2) != "-]":
                self.at += 1
                upper = self._character()
                if not _single(upper) or upper < members:
                    raise unsupported("has a range that runs backwards; write `\\-` for a dash")
                members = [(members[0][0], upper[0][0])]
            ranges += members
        return all_but(ranges) if negated else language.joined(ranges)

    def _character(self) -> Ranges:
        if found := _hex(self._pattern, self.at):
            self.at, code = found.end(), int(found[1] or found[2], 16)
            if 0xD800 <= code <= 0xDFFF:
                raise unsupported("has half of a surrogate pair; write the character itself")
            return [(code, code)]
        escaped = self._take("\\")
        if not (character := self._next()):
            raise unsupported("ends inside a class or after a backslash")
        self.at += 1
        code = ord(character)
        if escaped and character.isalnum():
            if character in _CLASSES:
                return _CLASSES[character]
            if not (code := _CONTROLS.get(character, 0)):
                raise unsupported(
                    "has an escape like `\\b`, `\\p` or `\\1`; use `\\d`, `\\w`, `\\s` or a class"
                )
        return [(code, code)]

    def _characters(self, ranges: Ranges) -> Part:
        unusable = _NOT_PLAIN if self._in_json else [(0, 0)]
        if plain := all_but([*all_but(ranges), *unusable]):
            return Part(_spelled(plain), language.one_of(plain))
        escapes = [
            (ord(letter), ord(letter))
            for code, letter in _ESCAPED.items()
            if any(low <= code <= high for low, high in ranges)
        ]
        if not escapes:
            raise unsupported("has a class with no character that a model can write")
        measured = language.then(language.one_of([(92, 92)]), language.one_of(escapes))
        return _group([Part(_spelled([(92, 92)]) + _spelled(escapes), measured)])

    def _next(self, count: int = 1) -> str:
        return self._pattern[self.at : self.at + count]

    def _take(self, character: str) -> bool:
        found = self._pattern.startswith(character, self.at)
        self.at += found
        return found


def _group(branches: list[Part]) -> Part:
    measured = language.either([branch.language for branch in branches])
    if not (texts := [branch.text for branch in branches if branch.text]):
        return Part("", measured)
    text = f"({'|'.join(texts)})"
    size = measured.size + 1
    return Part(text if len(texts) == len(branches) else f"({text}?)", measured._replace(size=size))


def _single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _spelled(ranges: Ranges) -> str:
    if _single(ranges) and re.fullmatch(r"[A-Za-z0-9 _@:/,;=!%-]", chr(ranges[0][0])):
        return chr(ranges[0][0])
    negated = ranges[-1][1] == LAST
    members = (
        _member(low) if low == high else f"{_member(low)}-{_member(high)}"
        for low, high in (all_but(ranges) if negated else ranges)
    )
    return f"[{'^' * negated}{''.join(members)}]"


def _member(code: int) -> str:
    if code > 0xFFFF or (32 <= code < 127 and chr(code) not in '"\\[]^-&~'):
        return chr(code)
    return f"\\x{code:02X}" if code < 128 else f"\\u{code:04X}"
