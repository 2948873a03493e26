"""What the targets share. Nothing here needs atheris."""

import asyncio
import importlib
import inspect
import itertools
import re
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from support.data import DATA
from underseal_core.errors import Error

NAMES = sorted(path.stem for path in (Path(__file__).parent / "targets").glob("*.py"))
SEPARATOR = b"<|>"

loop = cache(asyncio.new_event_loop)


class Target:
    """The parsers of one family of formats."""

    def __init__(self, *tables):
        """No fuzzer guesses a name that is looked up, so it gets each word of these modules."""
        self.parsers = {}
        self.words = sorted(set(re.findall(r"\w+", " ".join(map(inspect.getsource, tables)))))

    def parser(self, seeds):
        """`seeds` is a function that gives the inputs to start from."""

        def add(function):
            self.parsers[function.__name__] = function, seeds
            return function

        return add


def run(parser, data):
    with suppress(Error):
        parser(data)


def load(name):
    return importlib.import_module(f"fuzz.targets.{name}").target


def public(pattern):
    """More seeds, where the public vectors and real evidence are at hand."""
    return [path.read_bytes() for path in sorted(DATA.glob(pattern))]


@contextmanager
def printable_errors():
    """For the readers of files, whose refusals are shown in a terminal."""
    try:
        yield
    except Error as error:
        if str(error).replace("\n", "").isprintable():
            raise
        raise AssertionError("the refusal holds a control character") from error


@contextmanager
def no_error():
    """For a property, where even a typed error is a fault."""
    try:
        yield
    except Error as error:
        raise AssertionError("what should be valid was refused") from error


def join(*parts):
    return SEPARATOR.join(parts)


def split(data, count):
    return (data.split(SEPARATOR, count - 1) + [b""] * count)[:count]


def pieces(data):
    """Cuts that move with the input's length, and are few enough to keep a long input quick."""
    sizes = itertools.cycle((1, 1 + len(data) % 7, 2, 1 + len(data) // 16))
    start = 0
    while start < len(data):
        yield data[start : (start := start + next(sizes))]


def however_cut(read, data):
    """`read` takes pieces. It must refuse both the whole and the cut input, or give one result."""
    try:
        whole = read([data])
    except Error:
        with suppress(Error):
            read(pieces(data))
            raise AssertionError("refused whole, but accepted in pieces") from None
        raise
    with no_error():
        assert read(pieces(data)) == whole
    return whole
