import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from support import wire
from support.data import ROOT
from underseal_core.errors import ConfigError
from underseal_relay.__main__ import main
from underseal_relay.config import load

NODES = '[nodes]\na = "https://a.example/gateway"\n'


@pytest.fixture
def write(tmp_path):
    identity = wire.identity()
    (tmp_path / "relay.crt").write_bytes(identity.certificate)
    (tmp_path / "relay.key").write_bytes(identity.key)
    (tmp_path / "gateways.crt").write_bytes(identity.authority)
    (tmp_path / "credential").write_bytes(b"s3cret\n")

    def write(text):
        (tmp_path / "relay.toml").write_text(text)
        return tmp_path / "relay.toml"

    return write


def test_the_documented_configuration_loads(write):
    page = (Path(__file__).parents[2] / "docs/relay.md").read_text()
    settings = load(write(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]))
    assert settings.credential == "s3cret"
    assert settings.certificate_and_key == (wire.identity().certificate, wire.identity().key)
    assert len(settings.gateway_tls().get_ca_certs()) == 1
    assert "s3cret" not in repr(settings)


def test_files_saved_on_windows_mean_the_same(write, tmp_path):
    path = write(
        'version = 1\ncredential_file = "credential"\ngateway_ca_file = "gateways.crt"\n'
        f'tls = {{ certificate = "relay.crt", key = "relay.key" }}\n{NODES}'
    )
    clean = load(path)
    for file in tmp_path.glob("*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    saved = load(path)
    assert (saved.config, saved.credential) == (clean.config, "s3cret")
    assert saved.gateway_tls().get_ca_certs() == clean.gateway_tls().get_ca_certs()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[nodes]\n"a/b" = "https://a.example"', "nodes: 'a/b' cannot be a name"),
        ('[nodes]\na = "http://a.example"', "nodes.a must start with https://"),
        ('[nodes]\na = "a.example"', "nodes.a must be an address like"),
        ('[nodes]\na.b = "https://a.example"', "nodes.a must be an address in quotes; quote"),
        (f"{NODES}rate = 5", "rate stands below [nodes]"),
        (f'{NODES}listen = "127.0.0.1:1"', "listen stands below [nodes]"),
        ('listen = "0.0.0.0:443"', "listen is not a loopback address, so it needs TLS"),
        ('listen = "443"', "listen must be HOST:PORT"),
        ('metrics_listen = "9090"', "metrics_listen must be HOST:PORT"),
        ("workers = 0", "workers must be from 1"),
        ("rate = -1", "rate must be"),
        ("rate = nan", "rate must be"),
        ("rate = 1e-320", "rate must be"),
        ('rate = "5"', "rate: Expected `float`"),
        ("raet = 5", "unknown field `raet`"),
        ('trusted_proxies = ["proxy"]', "trusted_proxies: 'proxy' must be an address"),
        ('trusted_proxies = ["0.0.0.0/0"]', "would let anyone claim any address"),
        ('credential_file = "missing"', "credential_file: "),
        ('credential_file = "relay.key"', "credential_file: it must hold one word"),
        ('gateway_ca_file = "credential"', "gateway_ca_file: it must hold certificates"),
        ('tls = { certificate = "missing", key = "relay.key" }', "tls.certificate: "),
        ('tls = { certificate = "gateways.crt", key = "relay.key" }', "tls: the TLS certificate"),
    ],
)
def test_an_error_names_file_key_and_fix(write, text, message):
    path = write(f"version = 1\n{text}\n{'' if '[nodes]' in text else NODES}")
    with pytest.raises(ConfigError) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_trusted_proxies_allow_plain_http_off_loopback(write):
    text = f'version = 1\nlisten = "[::]:80"\ntrusted_proxies = ["10.0.0.0/8"]\n{NODES}'
    assert load(write(text)).config.needs_proxy()


NODE = "--node a=https://a.example/x"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "at least one --node"),
        ("--node https://a.example", "NAME=URL"),
        (f"{NODE} {NODE}", "twice"),
        (f"{NODE} --workers 0", "workers must be"),
        (f"{NODE} --listen 0.0.0.0:80", "needs TLS"),
        (f"{NODE} --config relay.toml", "--config replaces"),
    ],
)
def test_bad_options(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr("sys.argv", ["relay", "--check", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert re.match(f"error: .*{message}", capsys.readouterr().err)


def test_an_option_cannot_be_abbreviated(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["relay", "--che", *NODE.split(), "--check"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "unrecognized arguments: --che" in capsys.readouterr().err


def test_check_lists_the_nodes(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["relay", "--check", *NODE.split()])
    main()
    assert capsys.readouterr() == ("/a -> https://a.example/x\n", "")


def check(monkeypatch, write, tmp_path, trusted):
    (tmp_path / "gateways.crt").write_bytes(wire.identity().authority + trusted)
    path = write(f'version = 1\ngateway_ca_file = "gateways.crt"\n{NODES}')
    monkeypatch.setattr("sys.argv", ["relay", "--check", "--config", str(path)])
    main()
    return wire.identity().authority.count(b"\n") + 1


OTHER = wire.identity("other")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (wire.ending_in(-1).certificate, r"the certificate at line \d+ expired at"),
        (OTHER.der, "DER or UTF-16 near line"),
        (OTHER.certificate.decode().encode("utf-16"), "DER or UTF-16 near line"),
        (OTHER.certificate[:-30], "is not a whole certificate"),
        (OTHER.certificate[:93] + OTHER.certificate[158:], "is not a whole certificate"),
        (OTHER.certificate.replace(b"CERTIFICATE", b"PKCS7"), "is not a whole certificate"),
    ],
    ids=["expired", "DER", "UTF-16", "cut short", "a line lost", "another kind"],
)
def test_check_skips_no_certificate(monkeypatch, capsys, write, tmp_path, second, message):
    with pytest.raises(SystemExit, match="2"):
        check(monkeypatch, write, tmp_path, second)
    assert re.match(f"error: .*gateway_ca_file: .*{message}", capsys.readouterr().err)


def test_check_warns_two_weeks_ahead(monkeypatch, capsys, write, tmp_path):
    soon, later = wire.ending_in(13.5).certificate, wire.ending_in(14.5).certificate
    line = check(monkeypatch, write, tmp_path, soon.strip() + later)
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"gateway_ca_file: the certificate at line {line} expires in 13 days" in warning


@pytest.mark.parametrize("program", ["relay", "gateway"])
def test_version(monkeypatch, capsys, program):
    monkeypatch.setattr("sys.argv", [program, "--version"])
    with pytest.raises(SystemExit, match="0"):
        import_module(f"underseal_{program}.__main__").main()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"underseal-{program} {version}\n"
