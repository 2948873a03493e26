"""The recipes of the app guide, as programs."""

import re
from typing import NamedTuple

from support.data import ROOT
from support.pages import FENCE

SECTION = re.search(
    r"(?ms)^## Recipes\n(.*?)^## ", (ROOT / "docs/guides/app-developer.md").read_text()
)[1]
_INTRODUCTION, *_PARTS = re.split(r"(?m)^###+ (.*)\n", SECTION)
OPEN_SHELL = FENCE.search(_INTRODUCTION)[2]


class Recipe(NamedTuple):
    language: str
    text: str


def recipes():
    rows = re.findall(r"(?m)^\| (.*) \| `(.*)` \|$", _INTRODUCTION)
    found, shared = {title: Recipe("sh", command) for title, command in rows}, {}
    for title, part in zip(_PARTS[::2], _PARTS[1::2], strict=True):
        ((language, text),) = FENCE.findall(part)
        if title.endswith(" frameworks"):
            shared[language] = text
        else:
            found[title] = Recipe(language, shared.get(language, "") + text)
    return found
