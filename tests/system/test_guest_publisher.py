"""compose/publisher under a real Docker engine, with Debian's Caddy and HAProxy as their images."""

import subprocess
from functools import partial

import pytest

from support.data import ROOT
from system.guest.containers import CONFINED, Container
from system.guest.layers import bytecode
from system.guest.machine import PARTS, archive

pytestmark = pytest.mark.timeout(1800)  # The first test also builds the images and boots.

CADDY = {
    "Cmd": ["/usr/bin/caddy", "run", "--config=/etc/caddy/Caddyfile", "--adapter=caddyfile"],
    "Env": ["XDG_CONFIG_HOME=/config", "XDG_DATA_HOME=/data"],
}
# For the name localhost, Caddy is its own certificate authority.
CURL = "curl --silent --show-error --fail --insecure --max-time 20"
PAGES = {
    "/endorsement": "log.example",
    "/healthz": "ok",
    "/checkpoint": "log.example",
    "/.well-known/private-token-issuer-directory": "token-keys",
}


@pytest.fixture(scope="module")
def guest(request, boot, registry, images, tmp_path_factory):
    """Follows the publisher's guide."""
    guest, stack = boot(request, "publisher"), ROOT / "compose" / "publisher"
    caddy = subprocess.check_output(["tar", "-cC", PARTS / "caddy", "."])
    compiled = archive(bytecode(images / "publisher", tmp_path_factory.mktemp("bytecode")))
    variables = (
        f"PUBLISHER_IMAGE={registry.derive('publisher', images / 'publisher', compiled)}\n"
        f"CADDY_IMAGE={registry.derive('caddy', None, caddy, **CADDY)}\n"
        f"HAPROXY_IMAGE={registry.unpacked('haproxy')}\n"
    )
    shipped = "compose.yaml", "Caddyfile", "haproxy.cfg"
    files = {name: (stack / name).read_bytes() for name in shipped}
    guest.write("/srv/publisher", files | {".env": variables.encode()})
    guest.run(
        "cd /srv/publisher\n"
        "docker compose run --quiet-pull --rm publisher init --origin log.example --node node-1"
        " --relay https://relay.example --issuer https://log.example\n"
        "docker compose run --rm publisher issuer rotate\n"
        "docker compose run --rm accounts issuer add shop --quota 5000 --days 30\n"
        "docker compose --profile tokens up -d --quiet-pull"
    )
    assert_served(guest)
    return guest


def assert_served(guest):
    for path, text in PAGES.items():
        fetch = f"{CURL} https://localhost{path}"
        guest.wait(path, partial(guest.succeeds, fetch))
        assert text in guest.run(fetch)


@pytest.mark.parametrize("name", ["log", "issuer"])
def test_a_server_is_confined_and_publishes_no_port(guest, name):
    server = Container(guest, "underseal-publisher", name)
    assert server.confinement() == CONFINED
    assert not server.inspect()["HostConfig"]["PortBindings"]


def test_the_issuer_cannot_read_the_logs_key(guest):
    for name, sees in (("log", "True"), ("issuer", "False")):
        look = "import os; print(os.path.exists('private/log.key'))"
        assert guest.run(f'docker exec underseal-publisher-{name}-1 python3.11 -c "{look}"') == sees


def test_one_address_cannot_take_every_connection(guest):
    # Through localhost, Docker's proxy calls from another address.
    crowded = f"{CURL} --resolve localhost:443:10.0.2.15 https://localhost/checkpoint"
    assert guest.succeeds(crowded)
    guest.run(
        "docker pause underseal-publisher-web-1\n"  # It would close idle connections.
        "for _ in {1..300}; do exec {held}<>/dev/tcp/10.0.2.15/443; done\n"
        "read -t 20 -u $held || status=$?\n"
        "docker unpause underseal-publisher-web-1\n"
        "test $status = 1\n"  # The last was closed.
        f"{CURL} https://localhost/checkpoint"
    )
    guest.wait("room", partial(guest.succeeds, crowded))


def test_both_are_served_again_after_the_web_server_crashes(guest):
    Container(guest, "underseal-publisher", "web").crash()
    assert_served(guest)
