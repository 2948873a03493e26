"""Measures a pattern or a grammar from its parts, in constant time for each part.

To test a token, llama.cpp follows every way to read it, on the thread that all users share. So
`(a+)+` stalls the server. `ways` estimates that number for one token.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

from underseal_gateway.request.fitting.compilers import Compiler, unsupported

MAX_WAYS = 1 << 15
MAX_SIZE = 1500  # llama.cpp gives up at 2,000 rules for one repeat.
MAX_NESTING = 32
LAST = 0x10FFFF

_RUN = 32  # The characters of a long token.
_PHRASES = 2  # How often a token holds a phrase of unlike characters.

Ranges = list[tuple[int, int]]  # Of code points, with both ends.


class Language(NamedTuple):
    """Sets of characters are bit masks, in which all that is not ASCII shares one bit."""

    empty: bool = True  # Whether it matches the empty text.
    first: int = 0
    more: int = 0  # What may extend a text that already matches.
    every: int = 0
    long: bool = False  # Whether its matches differ much in length.
    phrase: bool = False  # Whether each match holds unlike characters.
    word: str = ""  # What each match starts with.
    whole: bool = True  # Whether `word` is its only match.
    ways: int = 1
    size: int = 0  # With counted repeats written out.
    heads: int = 0  # The rules that it can start with.
    recursive: bool = False


def one_of(ranges: Ranges) -> Language:
    mask = 0
    for low, high in ranges:
        mask |= (2 << min(high, 128)) - (1 << min(low, 128))
    word = chr(ranges[0][0]) if len(ranges) == 1 and ranges[0][0] == ranges[0][1] else ""
    return Language(False, mask, every=mask, word=word, whole=bool(word), size=1)


def then(a: Language, b: Language) -> Language:
    unsure = a.more & b.first  # Such a character may belong to either.
    splits = (_RUN if a.long and b.long else 2) if unsure and b.more else 1
    return Language(
        empty=a.empty and b.empty,
        first=a.first | (b.first if a.empty else 0),
        more=b.more | (a.more if unsure or b.empty else 0),
        every=a.every | b.every,
        long=b.long or (a.long and bool(unsure or b.empty)),
        phrase=a.phrase or b.phrase or not (a.empty or b.empty or a.first & b.first),
        word=(a.word + b.word)[:_RUN] if a.whole else a.word,
        whole=a.whole and b.whole,
        ways=_capped(a.ways * b.ways * splits),
        size=a.size + b.size,
        heads=a.heads | (b.heads if a.empty else 0),
        recursive=a.recursive or b.recursive,
    )


def either(branches: Sequence[Language]) -> Language:
    if len(branches) == 1:
        return branches[0]
    first = alike = 0
    for branch in branches:
        first, alike = first | branch.first, alike | first & branch.first
    rivals = [branch for branch in branches if branch.first & alike]
    words = sorted(rival.word for rival in rivals)
    if not any(later.startswith(earlier) for earlier, later in pairwise(words)):
        rivals = []
    empties = sum(branch.empty for branch in branches)
    ways = max(sum(rival.ways for rival in rivals), *(branch.ways for branch in branches))
    if sum(rival.recursive for rival in rivals) > 1:
        ways = MAX_WAYS + 1  # They double at each level.
    more = (*(each.more for each in branches), *(rival.every for rival in rivals))
    return Language(
        empty=bool(empties),
        first=first,
        more=reduce(or_, more, first if empties else 0),
        every=reduce(or_, (branch.every for branch in branches)),
        long=any(branch.long for branch in branches),
        phrase=all(branch.phrase for branch in branches),
        whole=False,
        ways=_capped(ways * max(empties, 1)),
        size=sum(branch.size for branch in branches) + 1,
        heads=reduce(or_, (branch.heads for branch in branches)),
        recursive=any(branch.recursive for branch in branches),
    )


def repeated(part: Language, least: int, most: int | None) -> Language:
    if most is not None and least > most:
        raise unsupported("has a repeat whose least count is above its most; swap them")
    if most == 0:
        return Language()
    if part.empty and most != 1:
        raise unsupported("repeats what can be empty, like `(a*)+`; write `a*`")
    turns = min(most or _RUN, _PHRASES if part.phrase else _RUN)
    splits = 2 if turns > 1 and part.more & part.first else 1
    return part._replace(
        empty=part.empty or not least,
        more=part.more | (0 if least == most else part.first),
        long=part.long or most is None or most - least > 4,
        phrase=part.phrase and least > 0,
        word=part.word if least else "",
        whole=False,
        ways=_capped((part.ways * splits) ** turns),
        size=min(part.size * (most or least + 1) + 1, MAX_SIZE + 1),
    )


def require_survivable(language: Language, compiler: Compiler) -> None:
    if language.size > MAX_SIZE:
        raise unsupported(
            f"has over {MAX_SIZE:,} parts with its repeats written out; lower the counts in `{{}}`"
        )
    if compiler.gbnf and language.ways > MAX_WAYS:
        raise unsupported(
            "can read one text in too many ways, like `(a+)+` or `(a|ab?)*`; make each choice "
            "inside a repeat clear from its first character"
        )


def joined(ranges: Ranges) -> Ranges:
    result: Ranges = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return result


def all_but(ranges: Ranges) -> Ranges:
    edges = pairwise([(0, -1), *joined(ranges), (LAST + 1, 0)])
    return [(end + 1, start - 1) for (_, end), (start, _) in edges if end + 1 < start]


def _capped(ways: int) -> int:
    return min(ways, MAX_WAYS + 1)
