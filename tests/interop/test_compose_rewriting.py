"""The npm package `yaml`, as SecretVM's deployment uses it, leaves our files as they are."""

import json
import random
import subprocess
from contextlib import suppress

import pytest

from support.compose import awkward_nodes, filled, node_compose, read
from support.data import ROOT
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import releasable
from underseal_core.node_file.secretvm.stable_yaml import dump

PIECES = [
    *" \n:#-?,'\"\\|>&*!%@`[]{}~._01aeox=é😀",
    *("null", "true", "no", "0x", ".inf", ": ", " #", "---", "  ", "word ", "word\n", "\n\n"),
    *("x" * n for n in (30, 66, 70, 74)),
]


def deployed(files):
    texts = json.dumps([file.decode() for file in files]).encode()
    output = subprocess.check_output(["node", ROOT / ".cache/yaml/deploy.mjs"], input=texts)
    return [text.encode() for text in json.loads(output)]


def test_each_template_is_kept_before_and_after_it_is_filled():
    paths = sorted(ROOT.glob("compose/node/*.yaml"))
    files = [path.read_bytes() for path in paths] + [filled(path) for path in paths]
    assert deployed(files) == files


def test_nodes_with_awkward_names_and_addresses_are_kept():
    files = list(awkward_nodes(300))
    assert deployed(files) == files
    for file in files[:30]:
        releasable(file, "node.yaml")


def test_any_text_is_kept_or_refused_and_is_read_back_whole():
    chance, trees, files = random.Random(1), [], []
    for _ in range(20_000):
        text = "".join(chance.choices(PIECES, k=chance.randint(0, 6))) + chance.choice(["", "\n"])
        tree = chance.choice([text, [text], {"b": [{"c": text, "d": None}]}, {"k" * 59: text}])
        with suppress(ConfigError):
            files.append(dump({"a": tree}))
            trees.append({"a": tree})
    assert 8_000 < len(files) < 18_000
    assert [file for file, after in zip(files, deployed(files), strict=True) if file != after] == []
    for tree, file in list(zip(trees, files, strict=True))[:3000]:
        with suppress(ConfigError):  # Compose takes more for a number, such as 1_0.
            assert read(file) == tree


def test_release_refuses_an_edit_just_if_the_platform_would_rewrite_it():
    node = node_compose()
    edits = [
        (b"443:8443", b"8443:8443"),
        (b"443:8443", b"'443:8443'"),
        (b'"8080"', b"'8080'"),
        (b"outside: {}", b"outside: null"),
        (b"outside: {}", b"outside:"),
        (b"cap_drop:\n      - ALL", b"cap_drop: [ALL]"),
        (b"name: underseal", b"name: underseal # Ours."),
        (b"version = 1", b"version = 1  # " + b"A long comment. " * 9),
        (b"#_Keep_this_long_line:_it_stops_SecretVM", b"# Keep"),
        (b"    env_file:\n      - usr/.env\n", b""),
    ]
    files = [node.replace(old, new, 1) for old, new in edits]
    kept = [file == after for file, after in zip(files, deployed(files), strict=True)]
    assert kept.count(True) == 3
    for file, same in zip(files, kept, strict=True):
        if same:
            releasable(file, "node.yaml")
        else:
            with pytest.raises(ConfigError, match="SecretVM"):
                releasable(file, "node.yaml")
