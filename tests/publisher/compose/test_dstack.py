"""What `app-compose.json` holds, and what is refused in it."""

import json
import re

import pytest

from support.compose import VERITY_ROOT, awkward_nodes, digest, node_compose, read, tdx_image
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of, releasable, rewritten
from underseal_core.node_file.common import layout
from underseal_core.protocol.gateway_config import ModelConfig, TokenConfig
from underseal_core.protocol.manifest import Backend

NODE = node_compose(provider="dstack")
DOCUMENT = json.loads(NODE)
TEXT = DOCUMENT["docker_compose_file"]
NEEDS = DOCUMENT["requirements"]


def saved(document):
    return f"{json.dumps(document, indent=2)}\n".encode()


def refusal(data):
    """What `release` says. A monitor must refuse the file as well."""
    with pytest.raises(ConfigError):
        plan_of(data, "file")
    with pytest.raises(ConfigError) as raised:
        releasable(data, "file")
    return str(raised.value)


def test_it_asks_for_the_boot_that_clients_require():
    assert (DOCUMENT["key_provider"], DOCUMENT["storage_fs"]) == ("none", "zfs")
    assert (DOCUMENT["no_instance_id"], DOCUMENT["allowed_envs"]) == (True, [])
    assert NEEDS == {"platforms": ["dstack-tdx"], "ephemeral_data_disk": True}
    assert [DOCUMENT[f"public_{page}"] for page in ("logs", "sysinfo", "tcbinfo")] == [False] * 3
    assert not any("script" in key for key in DOCUMENT)
    assert "$" not in TEXT


def test_the_model_starts_only_on_the_volume_that_was_checked():
    services = read(TEXT.encode())["services"]
    model, check = services["model-1"], services["weights-1"]
    (volume,), (mount,) = DOCUMENT["verity_volumes"], model["volumes"]
    assert (volume["verity_root"], volume["target"]) == (VERITY_ROOT, mount["source"])
    assert check["volumes"] == [mount]
    assert check["command"][:5:2] == ["check-weights", "llama.cpp", digest("weights")]
    assert model["depends_on"] == {"weights-1": {"condition": "service_completed_successfully"}}


def test_two_names_for_the_same_weights_share_a_volume():
    other = ModelConfig("other", layout.api_url(2), digest("weights"), "llama.cpp")
    node = node_compose(provider="dstack", more=[other])
    assert len(releasable(node, "file").servers) == 2
    assert json.loads(node)["verity_volumes"] == DOCUMENT["verity_volumes"]


def test_awkward_names_survive_both_formats():
    for node in awkward_nodes(15, "dstack"):
        plan = releasable(node, "file")
        assert plan.servers[0].verity_root
        assert rewritten(node, "file") == node


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        *((f"{name}_script", "id", "runs as root") for name in ("init", "pre_launch", "bash")),
        ("key_provider", "kms", "outlives a boot"),
        ("kms_enabled", True, "outlives a boot"),
        ("local_key_provider_enabled", True, "outlives a boot"),
        ("allowed_envs", ["A"], "not measured"),
        ("runner", "bash", "only Docker Compose"),
        ("manifest_version", 2, "older images"),
        ("public_logs", True, "logs"),
        ("public_logs", 0, "must be false, not 0"),
        ("public_sysinfo", True, "load"),
        ("public_tcbinfo", True, "shows nothing"),
        ("gateway_enabled", True, "dstack's own gateway"),
        ("features", ["tproxy-net"], "dstack's own gateway"),
        ("no_instance_id", False, "exact events"),
        ("event_log_version", 2, "exact events"),
        ("secure_time", False, "clock"),
        ("storage_fs", "ext4", "only ZFS"),
        ("storage_discard", True, "free"),
        ("swap_size", "1G", "reach the disk"),
        ("swap_size", 0.0, "must be 0, not 0.0"),
        ("requirements", NEEDS | {"gpu_policy": {"attest_gpu": False}}, "default policy"),
        ("requirements", NEEDS | {"ephemeral_data_disk": False}, "second boot"),
        ("requirements", NEEDS | {"os_version": "1"}, "known-safe"),
        ("verity_volumes", [], "and no others"),
        ("verity_volumes", [DOCUMENT["verity_volumes"][0] | {"target": "/run"}], "and no others"),
        ("later_option", True, "known-safe"),
        ("pre_launch_script", None, "null is not allowed"),
        ("name", [[[[[[]]]]]], "nested too deeply"),
        ("docker_compose_file", 1, "not text"),
        ("docker_compose_file", "\ud800", "not UTF-8"),
    ],
)
def test_an_unsafe_key_is_refused_by_name(key, value, reason):
    assert re.match(rf"file: {key}\b.*{reason}", refusal(saved(DOCUMENT | {key: value})))


@pytest.mark.parametrize("key", DOCUMENT)
def test_no_key_may_be_left_to_its_default(key):
    less = {name: value for name, value in DOCUMENT.items() if name != key}
    assert f"file: {key}: is missing" in refusal(saved(less))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("user: '0:0'", "user: '${PCCS_URL}'", "gateway.user: .*on dstack takes none"),
        ("HOME: /tmp", "HOME:", "environment.HOME: must be"),
        (".host-shared/.user-config", ".host-shared", r"gateway.volumes\[1\].source: must be"),
        ("create_host_path: false", "create_host_path: true", "create_host_path: must be false"),
        ("network_mode: none", "network_mode: host", "share a namespace"),
        ("restart: always", "restart: always\n    network_mode: none", "model-1.network_mode: not"),
        ("restart: always", "restart: always\n    env_file: [a]", "model-1.env_file: not allowed"),
        ("restart: always", "restart: on-failure", "always comes back"),
        ("completed_successfully", "started", "only after its weights are checked"),
        (f"/run/weights-{VERITY_ROOT}", "/var/run/dstack.sock", "must start with a bind mount"),
        ('provider = "dstack"', 'provider = "tdx-guest"', 'provider must be "dstack"'),
    ],
)
def test_the_compose_text_is_held_to_its_layout(old, new, reason):
    edited = saved(DOCUMENT | {"docker_compose_file": TEXT.replace(old, new)})
    assert re.match(rf"file: docker_compose_file:\d+: .*{reason}", refusal(edited))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    image: ", "    # image: honest\n    image: "),
        ("    image: ", "    'image': "),
        ("    image: ", "    image:\n      "),
        ("\n", "\r\n"),
        ("name: underseal", "\ufeffname: underseal"),
    ],
    ids=["comment", "quoted key", "next line", "crlf", "bom"],
)
def test_the_compose_text_has_one_spelling_so_that_no_image_hides_from_a_reader(old, new):
    document = DOCUMENT | {"docker_compose_file": TEXT.replace(old, new)}
    edited = f"{json.dumps(document, indent=2, ensure_ascii=False)}\n".encode()
    assert re.match(r"file: docker_compose_file:\d+: .*mislead a reader", refusal(edited))
    assert rewritten(edited, "file") == NODE


def test_the_text_is_read_with_the_line_break_that_dstack_adds():
    last = TEXT.replace("name: underseal\n", "") + "name: |\n  underseal"
    assert r'not "underseal\n"' in refusal(saved(DOCUMENT | {"docker_compose_file": last}))


def test_what_dstack_cannot_do_is_refused_with_what_to_use():
    sqlite = node_compose(provider="dstack", tokens=TokenConfig(layout.SPENT_STORE))
    assert "spent again. Use --tokens valkey" in refusal(sqlite)
    backend = Backend(digest("backend"), (tdx_image(),))
    far = ModelConfig("far", "https://far.example", digest("far"), "vllm", ("tee",), (), backend)
    assert "on SecretVM alone" in refusal(node_compose(provider="dstack", more=[far]))
    assert "give the whole app-compose.json" in refusal(TEXT.encode())


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\xef\xbb\xbf" + NODE, "file:1: not allowed: a byte order mark"),
        (NODE.replace(b"\n", b"\r\n"), "CRLF"),
        (NODE.rstrip(), "other spacing"),
        (NODE.replace(b'"runner"', rb'"\u0072unner"'), "file:4: not allowed: other spacing, esc"),
        (NODE.replace(b'"swap_size": 0', b'"swap_size": -0'), "numbers"),
    ],
    ids=["bom", "crlf", "end", "escape", "number"],
)
def test_another_spelling_is_refused_and_can_be_rewritten(data, reason):
    assert reason in refusal(data)
    assert rewritten(data, "file") == NODE


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (NODE.replace(b"{", rb'{"\u0072unner": "bash",', 1), "runner: this key is given twice"),
        (NODE.replace(b'"source"', b'"target": "/", "source"'), "target: this key is given twice"),
        (NODE + b"{}", "not valid JSON: Extra data"),
        (b'{"a":' * 9999, "not valid JSON"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (NODE + b" " * (200 << 10), "larger than"),
    ],
    ids=["twice", "twice inside", "two documents", "deep", "latin-1", "large"],
)
def test_what_parsers_could_differ_on_is_never_rewritten(data, reason):
    assert reason in refusal(data)
    with pytest.raises(ConfigError, match=reason):
        rewritten(data, "file")
