"""compose/publisher under a real Docker engine, with Debian's Caddy in place of Caddy's image."""

import subprocess

import pytest

from support.data import ROOT
from system.guest.containers import CONFINED, Container
from system.guest.machine import PARTS

pytestmark = pytest.mark.timeout(1800)  # The first test also builds the images and boots.

CADDY = {
    "Cmd": ["/usr/bin/caddy", "run", "--config=/etc/caddy/Caddyfile", "--adapter=caddyfile"],
    "Env": ["XDG_CONFIG_HOME=/config", "XDG_DATA_HOME=/data"],
}
# For the name localhost, Caddy is its own certificate authority.
CURL = "curl --silent --show-error --fail --insecure --max-time 20"


@pytest.fixture(scope="module")
def guest(boot, registry, images):
    """Follows the publisher's guide."""
    guest, stack = boot("publisher"), ROOT / "compose" / "publisher"
    caddy = subprocess.check_output(["tar", "-cC", PARTS / "caddy", "."])
    variables = (
        f"PUBLISHER_IMAGE={registry.add(images / 'publisher')}\n"
        f"CADDY_IMAGE={registry.derive('caddy', None, caddy, **CADDY)}\n"
    )
    files = {name: (stack / name).read_bytes() for name in ("compose.yaml", "Caddyfile")}
    guest.write("/srv/publisher", files | {".env": variables.encode()})
    guest.run(
        "cd /srv/publisher\n"
        "docker compose run --rm publisher init --origin log.example --node node-1"
        " --relay https://relay.example\n"
        "docker compose up -d"
    )
    wait_for_log(guest)
    return guest


def wait_for_log(guest):
    checkpoint = f"{CURL} https://localhost/checkpoint"
    guest.wait("the log", lambda: guest.succeeds(checkpoint))
    assert guest.run(checkpoint).startswith("log.example\n")


def test_the_log_is_confined_and_published_only_through_the_web_server(guest):
    log = Container(guest, "underseal-publisher", "log")
    assert log.confinement() == CONFINED
    assert not log.inspect()["HostConfig"]["PortBindings"]


def test_the_log_is_served_again_after_the_web_server_crashes(guest):
    Container(guest, "underseal-publisher", "web").crash()
    wait_for_log(guest)
