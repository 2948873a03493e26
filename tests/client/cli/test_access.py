"""The proxy's rules for keys, origins and aliases, with no sockets."""

import pytest

from underseal._cli.proxy import listen
from underseal._cli.proxy.access import Access, read_key, split_key
from underseal._session.aliases import Aliases
from underseal_core.errors import ConfigError, Refusal


@pytest.mark.parametrize("saved", [b"a+/=", b"a+/=\n", b"\xef\xbb\xbf a+/= \r\n\r\n"])
def test_a_key_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    assert read_key(tmp_path / "key") == "a+/="


@pytest.mark.parametrize("saved", [b"", b"\n", b"one\ntwo", "key".encode("utf-16"), b"cl\xc3\xa9"])
def test_a_key_file_that_holds_anything_else_is_named(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    with pytest.raises(ConfigError, match=r"key: must hold the key alone.*UTF-8"):
        read_key(tmp_path / "key")


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", "Bearer ke", "Bearer key2", "key", "Basic key", "Basic é"]
)
def test_nothing_but_the_key_will_do(authorization):
    with pytest.raises(Refusal, match="this proxy's key"):
        Access("key").require_key({"authorization": authorization, "x-api-key": "é"}, "")
    Access("key").require_key({"authorization": authorization}, "key")
    Access("key").require_key({"authorization": "bearer  key", "x-api-key": authorization}, None)


def test_the_key_comes_off_the_path():
    assert split_key("/key/k") == split_key("/key/k/") == ("k", "/")
    assert split_key("/key/k/v1/messages?beta=true") == ("k", "/v1/messages?beta=true")
    assert split_key("/v1/models/key/k") == (None, "/v1/models/key/k")


def test_with_a_key_it_may_listen_anywhere(monkeypatch):
    monkeypatch.setattr(listen.sockets, "bind", lambda address: f"bound to {address}")
    assert listen._bind("[::]:80", Access("key")) == "bound to [::]:80"


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("https://App.Example:443/", "https://app.example"),
        ("http://localhost:8080", "http://localhost:8080"),
        ("app://obsidian.md", "app://obsidian.md"),
    ],
)
def test_an_origin_is_compared_as_browsers_write_it(given, sent):
    assert Access(origins=[given]).allows_origin({"origin": sent})


@pytest.mark.parametrize("given", ["*", "null", "app.example", "https://a.example/chat", ""])
def test_what_is_not_one_origin_is_refused(given):
    with pytest.raises(ConfigError, match="one origin"):
        Access(origins=[given])


def test_the_first_alias_that_fits_counts():
    aliases = Aliases(["embed=embed", "sonnet[1m]=long", "*haiku* = small", "claude-*=big"])
    asked = ("embed", "sonnet[1m]", "sonnet1", "claude-haiku-4", "claude-opus")
    assert [*map(aliases.of, asked)] == ["embed", "long", None, "small", "big"]
    for rule in ("a", "a=", "=b"):
        with pytest.raises(ConfigError, match="FROM=TO"):
            Aliases([rule])
    for rules in ("a=b", {"a": "b"}):
        with pytest.raises(ConfigError, match="must be a list"):
            Aliases(rules)
