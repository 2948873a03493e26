"""Reads a GBNF grammar, and writes it again with one rule to a line."""

import re
from collections import deque
from itertools import pairwise

from underseal_gateway.request.fitting import language, patterns
from underseal_gateway.request.fitting.compilers import Budget, Compiler, unsupported
from underseal_gateway.request.fitting.language import LAST, Language, Ranges

MAX_DEPTH = 100  # Of groups and rules, one inside another.
_ROUNDS = 6

_ESCAPE = r"""\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U000[0-9A-Fa-f]{5}|[trn\\"\[\]])"""
_NAME = r"[A-Za-z][A-Za-z0-9-]{0,63}"
_token = re.compile(
    rf"""(?:\s|\#[^\n]*+)*+(::=|[()|.]|{_NAME}|{patterns.COUNT}
    |"(?:[^"\\\0\n\r]|{_ESCAPE})*+"|\[(?:[^\]\\\0\n\r]|{_ESCAPE})++\]|\Z)""",
    re.VERBOSE | re.ASCII,
).match
_CHARACTER = rf"(?:{_ESCAPE}|.)"
_characters = re.compile(_CHARACTER).findall
_members = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?").findall
_count = re.compile(patterns.COUNT).fullmatch
_UNKNOWN = Language(empty=False, whole=False, recursive=True)


def rewritten(grammar: str, compiler: Compiler, budget: Budget) -> str:
    budget.spend(len(grammar))
    rules = _rules(grammar)
    # What is known of a rule that is inside itself grows from round to round.
    known: dict[str, Language] = {}
    for _ in range(_ROUNDS):
        before, known = known, _Round(rules, known).measured
        if known == before or not known["root"].recursive:
            break
    else:
        raise unsupported("has too many rules that lead back to each other")
    for measured in known.values():
        language.require_survivable(measured, compiler)
        budget.spend(measured.size // 16)
    return "".join(f"{name} ::= {' '.join(rules[name])}\n" for name in rules if name in known)


def _rules(grammar: str) -> dict[str, list[str]]:
    tokens, at = [], 0
    while (found := _token(grammar, at)) and found[1]:
        tokens.append(found[1])
        at = found.end()
    if not found:
        line = grammar.count("\n", 0, at) + 1
        raise unsupported(
            f"is not GBNF of rules, strings, classes and repeats, from line {line} on"
        )
    rules: dict[str, list[str]] = {}
    body = None
    for token, following in pairwise([*tokens, ""]):
        if following == "::=" and token[0].isalpha() and token not in rules:
            body = rules[token] = []
        elif body is None or following == "::=":
            raise unsupported("must be GBNF rules like `name ::= ...`, each with a name of its own")
        elif token != "::=":
            if token in "|)" and (not body or body[-1] in "|("):
                body.append('""')
            body.append(token)
    for each in rules.values():
        if not each or each[-1] == "|":
            each.append('""')
    return rules


class _Round:
    """Measures each rule that `root` reaches, once."""

    def __init__(self, rules: dict[str, list[str]], earlier: dict[str, Language]) -> None:
        self.measured: dict[str, Language] = {}
        self._rules = rules
        self._earlier = earlier
        self._bits = {name: 1 << number for number, name in enumerate(rules)}
        self._open: set[str] = set()
        self._rule("root", 0)

    def _rule(self, name: str, depth: int) -> Language:
        if name not in self._rules:
            raise unsupported("lacks the rule `root`, or another that it names")
        if name in self._open:
            found = self._earlier.get(name, _UNKNOWN)._replace(ways=1, word="", recursive=True)
        elif name in self.measured:
            found = self.measured[name]
        else:
            self._open.add(name)
            found = self._choice(tokens := deque(self._rules[name]), depth)
            if tokens:
                raise unsupported("closes a group that it did not open")
            if found.heads & self._bits[name]:
                raise unsupported("has a rule that starts with itself; write it with `*` or `+`")
            self._open.remove(name)
            self.measured[name] = found
        return found._replace(size=1, heads=found.heads | self._bits[name])

    def _choice(self, tokens: deque[str], depth: int) -> Language:
        if depth > MAX_DEPTH:
            raise unsupported(f"nests groups and rules over {MAX_DEPTH} deep")
        branches = [Language()]
        while tokens and tokens[0] != ")":
            if (token := tokens.popleft()) == "|":
                branches.append(Language())
                continue
            part = self._atom(token, tokens, depth + 1)
            if tokens and (found := _count(tokens[0])):
                tokens.popleft()
                if (counts := patterns.counts(found))[1] == 0 or token == '""':
                    raise unsupported("has a part that is repeated to nothing; remove it")
                part = language.repeated(part, *counts)
            branches[-1] = language.then(branches[-1], part)
        return language.either(branches)

    def _atom(self, token: str, tokens: deque[str], depth: int) -> Language:
        if token == "(":
            inside = self._choice(tokens, depth)
            if not tokens:
                raise unsupported("leaves a group open")
            tokens.popleft()
            return inside
        if token[0].isalpha():
            return self._rule(token, depth)
        if token[0] in "[.":
            return language.one_of(_class(token))
        if token[0] != '"':
            raise unsupported("has a repeat with nothing before it")
        text = Language()
        for code in map(_code, _characters(token[1:-1])):
            text = language.then(text, language.one_of([(code, code)]))
        return text._replace(size=1)


def _class(token: str) -> Ranges:
    if token == ".":
        return [(1, LAST)]
    negated = token[1] == "^"
    ranges = [(_code(low), _code(high or low)) for low, high in _members(token[1 + negated : -1])]
    ordered = ranges and all(low <= high for low, high in ranges)
    ranges = language.all_but([*(ranges if negated else language.all_but(ranges)), (0, 0)])
    if not (ordered and ranges):
        raise unsupported("has a class that is empty, or a range that runs backwards")
    return ranges


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(character, character[-1]))
