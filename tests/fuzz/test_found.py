"""Inputs that once got past a parser as something other than a typed error."""

import pytest

from underseal_core import minimal
from underseal_core.attestation.types import Policy
from underseal_core.errors import ConfigError, FormatError
from underseal_core.node_file.common.yaml_source import Document
from underseal_core.schema import from_toml

LONGEST = b"9" * 4300  # Python converts no longer number to or from text.


def test_toml_with_a_number_too_long_to_read():
    with pytest.raises(ConfigError, match=r"^file: not valid TOML"):
        from_toml(b"a = 9" + LONGEST, Policy, "file")


@pytest.mark.parametrize("part", [b"a", b' "\\"" ', b"','"])
@pytest.mark.parametrize(
    "place",
    [b"%b = 1", b"\xef\xbb\xbf%b = 1", b"\n [[%b]]", b"a = {%b = 1}", b"a = {b = 1, %b = 1}"],
)
def test_toml_with_a_key_whose_parts_would_fill_the_memory(place, part):
    with pytest.raises(ConfigError, match="unknown field"):
        from_toml(place % b".".join([part] * 65), Policy, "file")
    with pytest.raises(ConfigError, match=r"^file: a key has more than 64 dots"):
        from_toml(place % b".".join([part] * 66), Policy, "file")


def test_toml_with_a_key_that_would_steer_a_terminal():
    with pytest.raises(ConfigError, match=r"unknown field `\\x1b\[2J`"):
        from_toml(rb'"\u001b[2J" = 1', Policy, "file")


@pytest.mark.parametrize(
    "text",
    [rb'a: "\U00110000"', rb'a: "\UFFFFFFFF"', b"%YAML 1.9" + LONGEST + b"\n---\na: b"],
    ids=["past Unicode", "past a C int", "directive"],
)
def test_yaml_with_a_number_too_large(text):
    with pytest.raises(ConfigError, match=r"^file: not valid YAML: a number"):
        Document(text, "file")


@pytest.mark.parametrize("opening", [b"{", b"{? ", b"? "])
def test_yaml_that_nests_in_its_keys(opening):
    with pytest.raises(ConfigError, match="a key must be text"):
        Document(opening * 2000, "file")


@pytest.mark.parametrize("content_type", ["application/json", "application/x-ndjson"])
def test_an_answer_whose_token_counts_add_up_to_a_number_too_long_to_write(content_type):
    usage = b'{"input_tokens":%b,"cache_read_input_tokens":%b}' % (LONGEST, LONGEST)
    answer = minimal.AnswerFilter("/v1/messages", 200, content_type)
    with pytest.raises(FormatError, match="JSON"):
        answer.feed(b'{"usage":%b}\n' % usage) + answer.finish()
