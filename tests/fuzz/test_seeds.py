"""Keeps the fuzz targets working, without atheris."""

from contextlib import suppress

import pytest

from fuzz import harness
from underseal_core.errors import Error


@pytest.mark.parametrize("name", harness.NAMES)
def test_each_parser_gets_to_the_end_of_a_seed(name):
    for parser, seeds in harness.load(name).parsers.values():
        accepted = 0
        for seed in seeds():
            with suppress(Error):
                parser(seed)
                accepted += 1
        assert accepted, f"{parser.__name__} refuses all of its seeds"


def test_only_typed_errors_are_let_pass():
    harness.run(harness.load("bhttp").parsers["request"][0], b"not a request")
    with pytest.raises(ValueError, match="invalid literal"):
        harness.run(int, b"not a number")
