"""Keeps the fuzz targets working, without atheris."""

from contextlib import suppress

import pytest

from fuzz import harness
from underseal_core.errors import Error


@pytest.mark.parametrize("name", harness.NAMES)
def test_each_parser_gets_to_the_end_of_a_seed(name):
    for parser, seeds in harness.load(name).parsers:
        accepted = 0
        for seed in seeds():
            with suppress(Error):
                parser(seed)
                accepted += 1
        assert accepted, f"{parser.__name__} refuses all of its seeds"


def test_only_typed_errors_are_let_pass():
    target = harness.Target()
    target.parser(list)(lambda data: harness.load("bhttp").parsers[0][0](data))
    target.parser(list)(int)
    target.run(b"\0not a request")
    with pytest.raises(ValueError, match="invalid literal"):
        target.run(b"\1not a number")
