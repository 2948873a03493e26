import re
from typing import Annotated

import pytest
from msgspec import Meta

from underseal_core import schema
from underseal_core.errors import ConfigError, Error
from underseal_core.protocol.manifest import HardwareId
from underseal_core.protocol.service import Service
from underseal_core.schema import from_toml

GOOD = 'version = 1\nrelay = "https://relay.example"\nnodes = ["a"]\n[log]\npolicy = """\nx\n"""\n'


@pytest.mark.parametrize("saved", ["\ufeff" + GOOD, GOOD.replace("\n", "\r\n"), GOOD.strip()])
def test_a_file_as_editors_save_it_reads_the_same(saved):
    assert from_toml(saved.encode(), Service, "f") == from_toml(GOOD.encode(), Service, "f")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 1", '= "1"', "f: version: .*without quotes"),
        ('["a"]', '"a"', "f: nodes: .*write a list"),
        ('["a"]', "[1]", r"f: nodes\[0\]: .*in quotes"),
        ("version = 1", "", "f: .*`version`; add it"),
        ("[log]", "[log]\nmin_nodes = 2", r"f: log: .*`min_nodes`.*which \[table\]"),
        ("https://", "", "f: relay must be an address"),
        ("https://", "https://me@", "f: relay must not hold a user name"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(old, new, message):
    with pytest.raises(ConfigError, match=message):
        from_toml(GOOD.replace(old, new).encode(), Service, "f")


def test_utf_16_is_named():
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        from_toml(GOOD.encode("utf-16"), Service, "f")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (schema.Label, "printable ASCII characters, with no space"),
        (schema.NodeName, "starting with a letter or digit"),
        (schema.Sha256, "64 hex digits"),
        (schema.Sha384, "96 hex digits"),
        (HardwareId, "16, 32 or 128"),
        (Annotated[str, Meta(pattern="^[xy]$")], "text of another form"),
    ],
)
def test_no_error_shows_a_pattern(kind, words):
    for read in (
        lambda: from_toml(b'name = "a b"', dict[str, kind], "file"),
        lambda: from_toml(b'"a b" = 1', dict[kind, int], "file"),
        lambda: schema.from_json(b'"a b"', kind, "it"),
    ):
        with pytest.raises(Error, match=words) as caught:
            read()
        assert not re.search(r"regex|\[[^.]", str(caught.value))
