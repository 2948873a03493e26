"""What the operator supplies: variables on SecretVM, and one file on dstack."""

import traceback
from types import SimpleNamespace

import httpx
import pytest

from support import wire
from support.service import Standard, chat, message
from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import (
    ENV_RELAY_CREDENTIAL,
    UNMEASURED,
    HardwareConfig,
    TokenConfig,
)
from underseal_gateway import settings
from underseal_sandbox import Sandbox

STRAY = dict.fromkeys([*UNMEASURED, "OTHER"], "stray")
FILE = (
    'version = 1\ntls_certificate = """\na\nb\n"""\ntls_key = "k"\n'
    'relay_credential = "r"\nspent_store = "s"\n'
)


@pytest.fixture
def read(tmp_path):
    def read(data, provider="dstack", tokens=None):
        if data is not None:
            (tmp_path / "user-config").write_bytes(data)
        config = SimpleNamespace(hardware=HardwareConfig(provider), tokens=tokens)
        return settings.read(config, STRAY, tmp_path / "user-config")

    return read


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")])
def test_on_dstack_they_come_from_the_file_alone(read, text):
    assert read(text.encode()) == {
        "UNDERSEAL_TLS_CERTIFICATE": "a\nb\n",
        "UNDERSEAL_TLS_KEY": "k",
        "UNDERSEAL_RELAY_CREDENTIAL": "r",
        "UNDERSEAL_SPENT_STORE": "s",
    }
    assert read(b"version = 1") == {}


def test_elsewhere_they_come_from_the_listed_variables_alone(read):
    assert read(FILE.encode(), "tdx-guest") == dict.fromkeys(UNMEASURED, "stray")


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (None, "No such file"),
        (b"", "version is missing or wrong"),
        (b"version = 2", "version is missing or wrong"),
        (b'version = "hunter2"', "version is missing or wrong"),
        (b'version = 1\ntls_key = ["hunter2"]', "tls_key is missing or wrong"),
        (b'version = 1\nbackend_api_key = "hunter2"', "unknown key"),
        (b"version = 1\nhunter2 = 1", "unknown key"),
        (b"version = 1\n[hunter2]\n[hunter2]", r"not valid TOML \(at "),
        (b"version = 1\ntls_key = hunter2", r"not valid TOML \(at line 2, column 11\)"),
        ('version = 1\ntls_key = "hunter2"'.encode("utf-16"), "not UTF-8"),
        pytest.param(b"version = 1\n" + b"#hunter2" * 8192, "larger than 65,536", id="long"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_never_quoted(read, data, why):
    with pytest.raises(ConfigError, match=why) as caught:
        read(data)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_on_dstack_spent_tokens_must_be_kept_off_the_disk(read):
    assert read(FILE.encode(), tokens=TokenConfig())
    for data, sqlite in ((FILE.encode(), "db"), (b"version = 1", "db"), (b"version = 1", None)):
        with pytest.raises(ConfigError, match="erases the disk at each boot"):
            read(data, tokens=TokenConfig(sqlite))


def hop(credential, listen="0.0.0.0:443"):
    identity = wire.identity()
    given = {
        "UNDERSEAL_TLS_CERTIFICATE": identity.certificate.decode(),
        "UNDERSEAL_TLS_KEY": identity.key.decode(),
    }
    return settings.hop(listen, given | ({ENV_RELAY_CREDENTIAL: credential} if credential else {}))


def test_off_loopback_it_needs_tls_and_a_word_on_who_may_ask():
    assert settings.hop("127.0.0.1:1", {}) == (None, None, ())
    with pytest.raises(ConfigError, match="UNDERSEAL_TLS_CERTIFICATE"):
        settings.hop("0.0.0.0:443", {ENV_RELAY_CREDENTIAL: "word"})
    with pytest.raises(ConfigError, match="or to the word anyone"):
        hop(None)
    assert hop("anyone\n").authorizations == ()


@pytest.mark.parametrize("text", ["old new", "\ufeffold \r\n\ufeffnew\r\n", "\told\nnew "])
def test_a_credential_means_the_same_however_its_file_was_saved(text):
    assert hop(text).authorizations == (b"Bearer old", b"Bearer new")


@pytest.mark.parametrize("text", [" ", "hunter2\xe9", "h\0u\0", "hunter2 anyone", "\udcffhunter2"])
def test_a_bad_credential_is_refused_and_never_quoted(text):
    with pytest.raises(ConfigError, match=ENV_RELAY_CREDENTIAL) as caught:
        hop(text)
    assert "hunter2" not in str(caught.value)


def test_a_gateway_on_dstack_serves_with_the_files_key_and_credential(monkeypatch):
    identity = wire.identity()
    monkeypatch.setattr(
        "underseal_sandbox.parties.node._USER_CONFIG",
        b"version = 1\nrelay_credential = 'sesame'\ntls_certificate = '''%b'''\ntls_key = '''%b'''"
        % (identity.certificate, identity.key),
    )
    with (
        Sandbox(workload="dstack") as sandbox,
        httpx.Client(verify=identity.client, trust_env=False) as http,
    ):
        standard = Standard(sandbox)
        standard.url, standard.http = standard.url.replace("http:", "https:"), http
        assert http.get(standard.url).status_code == 403
        http.headers["authorization"] = "Bearer sesame"
        assert standard.ask(message(chat())).status == 200
