"""Errors keep their facts between processes, and say what to do."""

import copy
import pickle
import resource
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest

import underseal
from support.service import CHAT, chat
from underseal._library_errors import as_library_error
from underseal._session.relay import KeyRejected, NodeDown
from underseal._state.history import MissingTiles
from underseal_core import errors
from underseal_sandbox import Sandbox

SPECIAL = [
    errors.VerificationError("key", "wrong"),
    errors.Refusal(413, "too_large", "too large"),
    MissingTiles(("tile/0/000",)),
    *(kind("slow down", 429) for kind in (errors.RelayError, KeyRejected, NodeDown)),
]
KINDS = {kind for kind in vars(errors).values() if type(kind) is type}
ERRORS = SPECIAL + [
    kind("why") for kind in sorted(KINDS - set(map(type, SPECIAL)), key=lambda kind: kind.__name__)
]
LIBRARIES = [
    {"timeout": httpx.ReadTimeout, "broken": httpx.NetworkError, "other": Exception},
    *(
        {"timeout": sdk.APITimeoutError, "broken": sdk.APIConnectionError, "other": base}
        for sdk, base in ((openai, openai.OpenAIError), (anthropic, anthropic.AnthropicError))
    ),
]


def pickled(error):
    data = pickle.dumps(error)
    assert b"secret" not in data
    return pickle.loads(data)


@pytest.mark.parametrize("again", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_survives_pickling_and_copying(error, again):
    request = httpx.Request("POST", f"https://a:secret@underseal.invalid{CHAT}", content=b"secret")
    twins = [as_library_error(error, request, **library) for library in LIBRARIES]
    for one in [error, *twins]:
        other = again(one)
        assert (type(other), other.args, str(other)) == (type(one), error.args, str(error))
        assert vars(other).keys() == vars(one).keys()
        assert vars(error).items() <= vars(other).items()
    assert {again(one).request.url.path for one in twins} == {CHAT}


@contextmanager
def full_disk():
    """Unlike a file's mode, this stops root too."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def names_the_variable():
    return pytest.raises(underseal.StateError, match="UNDERSEAL_STATE_DIR")


@pytest.mark.parametrize("home", ["a file", "a dead link"])
def test_an_unusable_home_names_the_variable(shared, monkeypatch, tmp_path, home):
    path = tmp_path / "home"
    path.touch() if home == "a file" else path.symlink_to(tmp_path / "nowhere")
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("UNDERSEAL_STATE_DIR")
    with underseal.Client(shared.service) as client, names_the_variable():
        client.post(CHAT, json=chat())


def test_so_does_a_history_that_cannot_be_written(shared):
    with underseal.Client(shared.service) as client, names_the_variable(), full_disk():
        client.verify()


def test_and_a_wallet(tmp_path):
    with (
        Sandbox(relay_rate=0, tokens=True) as sandbox,
        underseal.Client(sandbox.service, api_key=sandbox.api_key) as client,
    ):
        client.verify()
        with names_the_variable(), full_disk():
            client.post(CHAT, json=chat())
        (tmp_path / "state/tokens").rename(tmp_path / "elsewhere")
        (tmp_path / "state/tokens").symlink_to(tmp_path / "nowhere")
        with names_the_variable():
            client.post(CHAT, json=chat())
