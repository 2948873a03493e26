"""What mypyc needs of the modules that `make wheel` compiles, as far as plain Python shows it."""

import abc
import ast
import asyncio
import importlib
import inspect
import os
import pkgutil
import re
import tomllib
import typing
from pathlib import Path

from support.data import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
HOT = {
    f"{Path(package).name}.{name.replace('/', '.')}"
    for package, names in PROJECT["underseal"]["compiled"].items()
    for name in names
}


def source_of(name):
    (path,) = ROOT.glob(f"*/{name.replace('.', '/')}.py")
    return path.read_text()


def classes():
    for package in PROJECT["hatch"]["build"]["targets"]["wheel"]["packages"]:
        top = importlib.import_module(Path(package).name)
        for _, name, _ in pkgutil.walk_packages(top.__path__, f"{top.__name__}."):
            if name != "underseal._httpx2":  # For apps that bring that library.
                module = importlib.import_module(name)
                yield from (found for _, found in inspect.getmembers(module, inspect.isclass))


def test_the_hot_modules_are_compiled_exactly_when_the_wheel_is_under_test():
    suffixes = {Path(importlib.import_module(name).__file__).suffix for name in HOT}
    assert suffixes == {".so" if os.environ.get("UNDERSEAL_COMPILED") else ".py"}


def test_no_inheritance_crosses_the_edge_of_the_compiled_code():
    """mypyc lays out a class as if its plain bases held no data. With an exception, it crashes."""
    empty = {object, abc.ABC, typing.Generic, asyncio.Protocol, asyncio.BaseProtocol}
    for each in classes():
        compiled = {base for base in each.__mro__ if base.__module__ in HOT}
        if each not in compiled:
            assert not compiled, each
        elif not issubclass(each, tuple):  # It leaves a named tuple to Python.
            assert set(each.__mro__) - compiled <= empty, each


def test_no_compiled_module_casts_to_a_builtin_type():
    """mypyc checks such a cast, so it would fail where plain Python lets the value pass."""
    for name in HOT:
        assert not re.search(r"\bcast\((bytes|str|int|float|list|dict|tuple)\b", source_of(name))


def test_no_compiled_module_awaits_in_a_finally_block():
    """After such a block, mypyc can raise an error again that was already handled."""
    for name in HOT:
        tries = [node for node in ast.walk(ast.parse(source_of(name))) if type(node) is ast.Try]
        inside = {type(node) for each in tries for end in each.finalbody for node in ast.walk(end)}
        assert not inside & {ast.Await, ast.AsyncWith, ast.AsyncFor}, name


def test_the_pinned_mypyc_is_the_mypy_that_checks_the_source():
    pins = [(ROOT / name).read_text() for name in ("tests/requirements.txt", "images/compiler.txt")]
    linting, compiling = (re.search(r"(?m)^mypy==\S+", text)[0] for text in pins)
    assert linting == compiling, "run `make images-lock`"
