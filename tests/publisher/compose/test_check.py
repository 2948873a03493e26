"""What `release` allows in a compose file."""

import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support.compose import FILES, GATEWAY_IMAGE, SERVER_IMAGE, digest, node_compose, read
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.common import layout
from underseal_core.node_file.common.reasons import NEVER
from underseal_core.node_file.secretvm.stable_yaml import dump
from underseal_core.protocol.gateway_config import UNMEASURED, ModelConfig, TokenConfig

SQLITE = TokenConfig(layout.SPENT_STORE)
NODE = node_compose()


def refusal(compose):
    with pytest.raises(ConfigError) as caught:
        plan_of(compose, "node.yaml")
    return str(caught.value)


def replaced(old, new, compose=NODE):
    assert old.encode() in compose
    return compose.replace(old.encode(), new.encode(), 1)


def edited(path, change, compose=NODE):
    """`change` is the new value at a dotted path, or a function of the old; None deletes."""
    root = parent = read(compose)
    *parents, last = path.split(".")
    for key in parents:
        parent = parent[key]
    parent[last] = change(parent.get(last) or []) if callable(change) else change
    if parent[last] is None:
        del parent[last]
    return dump(root)


def plus(*items):
    return lambda old: [*old, *items]


def without(item):
    return lambda old: [word for word in old if word != item]


@pytest.mark.parametrize("server", ["llama.cpp", "vllm", "ollama"])
@pytest.mark.parametrize("provider", ["tdx-guest", "configfs-tsm", "sev-guest"])
def test_each_platform_and_server_passes(server, provider):
    plan = plan_of(node_compose(server=server, provider=provider), "node.yaml")
    assert (plan.gateway_image, plan.servers[0].image) == (GATEWAY_IMAGE, SERVER_IMAGE)
    assert (plan.config.hardware.provider, plan.config.models[0].server) == (provider, server)


@pytest.mark.parametrize(
    ("server", "words", "environment"),
    [
        (
            "llama.cpp",
            [
                "--log-disable",
                "--no-slots",
                "--no-mmap",
                "--no-ui",
                "--no-cache-prompt",
                "--cache-ram 0",
                "--slot-prompt-similarity 0",
                "--offline",
            ],
            {},
        ),
        (
            "vllm",
            [
                "--disable-uvicorn-access-log",
                "--no-enable-prefix-caching",
                "--mm-processor-cache-gb 0",
                "--allowed-media-domains none.invalid",
                "--shutdown-timeout 30",
            ],
            {"VLLM_XGRAMMAR_CACHE_MB": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"},
        ),
        ("ollama", ["serve"], {"OLLAMA_NO_CLOUD": "1"}),
    ],
)
def test_a_server_keeps_no_log_or_cache_and_stays_offline(server, words, environment):
    service = read(node_compose(server=server))["services"]["model-1"]
    assert [word for word in words if word not in " ".join(service["command"])] == []
    assert {f"{name}={value}" for name, value in environment.items()} <= set(service["entrypoint"])


def test_a_refusal_names_line_key_and_reason():
    compose = replaced("  model-1:\n    image", "  model-1:\n    privileged: true\n    image")
    line = compose.splitlines().index(b"    privileged: true") + 1
    assert refusal(compose) == (
        f"node.yaml:{line}: services.model-1.privileged: not allowed: "
        "gives a container the whole VM"
    )


def test_a_foreign_file_hears_of_all_its_hazards_at_once():
    compose = b"include: [other.yaml]\nservices:\n  web:\n    image: nginx\n    build: '.'\n"
    places = [line.split(": ")[:2] for line in refusal(compose).splitlines()]
    assert places == [
        ["node.yaml:1", "include"],
        ["node.yaml:4", "services.web.image"],
        ["node.yaml:5", "services.web.build"],
    ]


@pytest.mark.parametrize("key", [*NEVER, "sysctls", "extra_hosts", "runtime", "x-unknown"])
def test_no_service_takes_another_key(key):
    assert f"services.gateway.{key}: not allowed" in refusal(edited(f"services.gateway.{key}", "x"))


SOCKET = "/var/run/docker.sock:/var/run/docker.sock"
EDITS = [
    ("services.gateway.image", "underseal-gateway:1.0", "needs its digest"),
    ("services.model-1.image", SERVER_IMAGE[:-1], "needs its digest"),
    ("services.weights-1.image", SERVER_IMAGE, "gateway's own image"),
    ("services.gateway.volumes", [SOCKET], "Docker socket"),
    ("services.gateway.volumes", ["/:/host:ro"], "no bind mount"),
    ("services.gateway.volumes", ["/sys/kernel/config:/sys/kernel/config"], "no bind mount"),
    ("services.gateway.devices", plus("/dev/mem:/dev/mem"), "/dev/mem"),
    ("services.gateway.devices", ["/dev/sev-guest:/dev/sev-guest"], "its provider"),
    ("services.gateway.ports", plus("8080:8080"), "only its own"),
    ("services.gateway.read_only", 1, "must be true"),
    ("services.gateway.tmpfs", ["/usr"], "not allowed"),
    ("services.gateway.command", ["--config", "/tmp/other.toml"], "not allowed"),
    ("services.gateway.environment.LD_PRELOAD", "/x.so", "load code"),
    ("services.gateway.environment.SSLKEYLOGFILE", "/x", "not allowed"),
    ("services.gateway.environment.UNDERSEAL_TLS_KEY", "literal", "must be"),
    ("services.gateway.environment.UNDERSEAL_CONFIG", None, "is missing"),
    ("services.gateway.environment", ["UNDERSEAL_CONFIG"], "from the host"),
    ("services.model-1.environment", ["LLAMA_ARG_LOG_FILE"], "from the host"),
    ("services.model-1.environment.LLAMA_ARG_LOG_FILE", "/tmp/log", "log prompts"),
    ("services.model-1.ports", ["8080:8080"], "only the gateway"),
    ("services.model-1.networks.outside", {}, "internal network"),
    ("services.model-1.networks.model-1.ipv4_address", "10.213.1.4", "must be"),
    ("services.model-1.networks", None, "is missing"),
    ("services.model-1.logging", None, "can hold prompts"),
    ("services.model-1.logging.driver", "syslog", "can hold prompts"),
    ("services.model-1.read_only", False, "must not keep"),
    ("services.model-1.volumes", lambda old: [old[0].removesuffix(":ro")], "writable storage"),
    ("services.model-1.devices", ["/dev/tdx_guest:/dev/tdx_guest"], "only the gateway"),
    ("services.model-1.security_opt", plus("seccomp=unconfined"), "fewest privileges"),
    ("services.model-1.deploy", {"resources": {}}, "hardware.gpu"),
    ("services.model-1.restart", "on-failure", "always comes back"),
    ("services.model-1.attach", None, "can read Compose's"),
    ("services.model-1.healthcheck", None, "unmeasured variables"),
    ("services.model-1.entrypoint", without("-i"), 'lacks ["-i"]'),
    ("services.model-1.entrypoint", lambda old: [*old[:2], "LLAMA_ARG_X=1", *old[2:]], "ARG_X"),
    ("services.model-1.environment.UNDERSEAL_TLS_KEY", None, "is missing"),
    ("services.gateway.entrypoint", None, "drops unmeasured variables"),
    ("services.gateway.env_file", plus("other.env"), "this one file"),
    ("services.weights-1.env_file", None, "this one file"),
    ("services.weights-1.command", without("--mark-boot"), "--mark-boot"),
    ("networks.model-1.driver_opts", None, "inhibit_ipv4"),
    ("x-secretvm.endpoints_mask", "11000", "closes the VM's logs"),
    ("x-secretvm", None, "closes the VM's logs"),
    ("services.model-1.depends_on", None, "after its weights are checked"),
    ("services.model-1.command", without("--log-disable"), 'lacks ["--log-disable"]'),
    ("services.model-1.command", plus("--slot-save-path", "/tmp"), '"--slot-save-path" is not'),
    ("services.model-1.command", plus("--cache-ram", "0"), "must be"),
    ("services.model-1.command", plus("--ctx-size", "--tools"), '"--tools" is not allowed'),
    ("services.model-1.command", "llama-server", "must be"),
    ("services.weights-1.command", lambda old: [*old[:6], digest("x"), *old[7:]], "unchecked"),
    ("services.weights-1.command", lambda old: [*old[:4], "http://a.example", *old[5:]], "https"),
    ("services.weights-1.networks.model-1", {}, "not allowed"),
    ("services.sidecar", {"image": SERVER_IMAGE}, "not allowed"),
    ("networks.model-1.internal", False, "must be true"),
    ("networks.model-1.external", True, "not allowed"),
    ("networks.model-1.driver", "macvlan", "not allowed"),
    (f"volumes.weights-1-{digest('weights')}.driver_opts", {"o": "bind"}, "no bind mount"),
]


@pytest.mark.parametrize(("path", "change", "reason"), EDITS)
def test_an_unsafe_edit_is_refused_at_its_place(path, change, reason):
    message = refusal(edited(path, change))
    assert re.match(rf"node\.yaml:\d+: {re.escape(path)}", message)
    assert reason in message


def places(value, place=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key, (*place, key)
            yield from places(item, (*place, key))


def test_nothing_in_the_file_is_optional_or_open_to_other_keys():
    root = read(node_compose(gpu=True, tokens=SQLITE))
    tried = 0
    for parent, key, _ in list(places(root)):
        before = parent.copy()
        if isinstance(parent[key], dict):
            parent[key] = parent[key] | {"more": "x"}
        else:
            del parent[key]
        refusal(dump(root))
        parent.clear()
        parent.update(before) if isinstance(parent, dict) else parent.extend(before)
        tried += 1
    assert tried > 100
    plan_of(dump(root), "node.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "$HOME",
        "${HOME}",
        "${UNDERSEAL_TLS_KEY:-x}",
        "$$",
        "$UNDERSEAL_TLS_KEY",
        "${UNDERSEAL_TLS_CERTIFICATE}",
        "x${UNDERSEAL_TLS_KEY}",
    ],
)
def test_a_variable_is_allowed_only_under_its_own_name(text):
    message = refusal(edited("services.gateway.environment.UNDERSEAL_TLS_KEY", text))
    assert "unmeasured environment" in message


@pytest.mark.parametrize("name", sorted(UNMEASURED))
def test_the_unmeasured_names_are_for_the_gateways_variables_alone(name):
    for compose in (
        edited(f"services.model-1.environment.{name}", f"${{{name}}}"),
        replaced("https://models.example/smol", f"https://models.example/${{{name}}}"),
        replaced("version = 1", f"version = 1  # ${{{name}}}"),
    ):
        assert "unmeasured environment" in refusal(compose)


def test_a_variable_without_a_value_would_come_from_the_host():
    assert "environment.LD_PRELOAD: must be" in refusal(replaced('LD_PRELOAD: ""', "LD_PRELOAD:"))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("http://10.213.1.3:8080", "http://model-1:8080", "fixed address"),
        ("http://10.213.1.3:8080", "http://10.213.1.1:8080", "fixed address"),
        ('"0.0.0.0:8443"', '"127.0.0.1:8443"', "listen must be"),
        ("172.17.0.1:29343", "twin.example:29343", "attest server of this VM"),
        ("172.17.0.1:29343", "172.17.0.1:29344", "attest server of this VM"),
        ("spent.sqlite", "../spent.sqlite", "tokens.sqlite must be"),
        ('"smol:135m"', '"--tools"', "name of model"),
        ("version = 1", "version = 1\n        debug = true", "unknown field `debug`"),
        ("version = 1", 'version = 1\n        "\\u001b[2J" = 1', "unknown field `\\x1b[2J`"),
        ("version = 1", "version =", "not valid TOML"),
    ],
)
def test_the_gateways_configuration_is_checked(old, new, reason):
    message = refusal(replaced(old, new, node_compose(tokens=SQLITE)))
    assert "services.gateway.environment.UNDERSEAL_CONFIG" in message
    assert reason in message


@pytest.mark.parametrize("name", ["smol", "smol:cloud", "smol:120b-Cloud", "a.example/b/smol:1b"])
def test_an_ollama_model_has_a_tag_and_is_no_cloud_model(name):
    assert "model:tag" in refusal(node_compose(name, "ollama"))


@pytest.mark.parametrize("end", ["", "/manifests/", "/manifests/135m/more"])
def test_an_ollama_models_address_is_that_of_a_manifest(end):
    compose = replaced("/manifests/135m", end, node_compose(server="ollama"))
    assert "must end in /manifests/TAG" in refusal(compose)


def test_the_listing_is_the_one_that_the_digest_names():
    line = FILES.splitlines()[0]
    compose = replaced(line, line.replace("config", "other"), node_compose(server="vllm"))
    assert "SHA-256 of --files" in refusal(compose)


def test_a_gpu_that_is_granted_is_attested():
    compose = replaced("gpu = true", "gpu = false", node_compose(gpu=True))
    assert "services.model-1.deploy: not allowed" in refusal(compose)


def test_each_model_has_a_network_of_its_own():
    second = ModelConfig("second", layout.api_url(2), digest("second"), "llama.cpp")
    compose = node_compose(more=[second])
    assert len(plan_of(compose, "node.yaml").servers) == 2
    assert "not allowed" in refusal(edited("services.model-2.networks.model-1", {}, compose))
    assert "fixed address" in refusal(replaced("//10.213.2.3", "//10.213.1.3", compose))


def test_the_number_of_local_models_is_bounded():
    more = [ModelConfig(f"m{n}", layout.api_url(n), digest("m"), "llama.cpp") for n in range(2, 18)]
    assert len(plan_of(node_compose(more=more[:-1]), "node.yaml").servers) == 16
    assert "at most 16" in refusal(node_compose(more=more))


def test_an_operator_may_tune_the_server_and_move_the_port():
    compose = edited("services.model-1.command", plus("--ctx-size", "8192", "--embeddings"))
    plan = plan_of(edited("services.gateway.ports", ["8443:8443"], compose), "node.yaml")
    assert plan.port == 8443
    assert plan.servers[0].tuning == {"--ctx-size": "8192", "--embeddings": None, "--parallel": "4"}


READ_ONLY = "read_only: true"
NUMBERS_AND_DATES = "1_0", "0b1", "0X1f", "-1", "1e3", ".5", "-.inf", "2027-1-2", "[a:b]"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (READ_ONLY, f"read_only: false\n    {READ_ONLY}", "given twice"),
        (READ_ONLY, f"'read_only': false\n    {READ_ONLY}", "given twice"),
        (READ_ONLY, "read_only: &on true", "anchors"),
        (READ_ONLY, "read_only: *on", "anchors"),
        (READ_ONLY, "<<: {read_only: true}", "merge keys"),
        (READ_ONLY, "read_only: !reset true", "tags"),
        (READ_ONLY, "read_only: !!bool true", "tags"),
        (READ_ONLY, "read_only: yes", 'must be true, not "yes"'),
        (READ_ONLY, "read_only: tRue", "must be true"),
        (READ_ONLY, "read_only: 'true'", "must be true"),
        (READ_ONLY, "? [read_only]\n    : true", "a key must be text"),
        (READ_ONLY, f"{READ_ONLY} # \u2028    privileged: true", "U+2028"),
        (READ_ONLY, f"{READ_ONLY} # \x85    privileged: true", "U+0085"),
        (READ_ONLY, f"{READ_ONLY} # \r    privileged: true", "U+000D"),
        (READ_ONLY, "read_only:\ttrue", "a tab"),
        (READ_ONLY, "read_only: true: true", "not valid YAML"),
        *(("restart: no", f"restart: {text}", "parsers differ") for text in NUMBERS_AND_DATES),
        ("core: 0", "core: 00", "parsers differ"),
        ("restart: no", 'restart: "\\x6eo"', "escapes"),
        ("CONFIG: |", "CONFIG: >", "folded"),
        ("name: underseal", "%YAML 1.1\n---\nname: underseal", "directives"),
        ("name: underseal", "name: underseal\n---", "one YAML document"),
    ],
)
def test_yaml_that_parsers_read_differently_is_refused(old, new, reason):
    message = refusal(replaced(old, new))
    assert re.match(r"node\.yaml:\d+: ", message)
    assert reason in message


@pytest.mark.parametrize(
    ("compose", "reason"),
    [
        (b"", "empty"),
        (b"- a", "not a compose file"),
        (b"services: 1", "services.gateway.image: is missing"),
        (NODE.decode().encode("utf-16"), "save it as UTF-8"),
        (b"[" * 50_000, "nested too deeply"),
        (b"#" * 200_000, "larger than"),
    ],
    ids=range(6),
)
def test_what_is_no_compose_file_is_named(compose, reason):
    assert reason in refusal(compose)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + NODE,
        NODE.replace(b"\n", b"\r\n"),
        NODE.rstrip(),
        NODE.replace(b": true", b": True"),
        "---\n# Größe\n".encode() + NODE + b"\n\n",
        NODE.replace(b"outside: {}", b"outside:").replace(b"443:8443", b"'443:8443'"),
        NODE.replace(b"cap_drop:\n      - ALL", b"cap_drop: [ALL]"),
    ],
    ids=["bom", "crlf", "no-final-newline", "True", "comments", "other-spellings", "flow"],
)
def test_a_file_as_editors_save_it_means_the_same(saved):
    assert plan_of(saved, "node.yaml") == plan_of(NODE, "node.yaml")


@given(st.data())
def test_a_damaged_file_is_refused_clearly_or_means_what_its_plan_says(data):
    start = data.draw(st.integers(0, len(NODE)))
    insert = data.draw(st.text(" \n-:#'\"|&*![]{},?%a1", max_size=3)).encode()
    compose = NODE[:start] + insert + NODE[start + data.draw(st.integers(0, 3)) :]
    try:
        plan = plan_of(compose, "node.yaml")
    except ConfigError:
        return
    theirs = yaml.load(compose, yaml.BaseLoader)["services"]
    assert theirs["gateway"]["environment"]["UNDERSEAL_CONFIG"] == plan.config_text
    assert theirs["model-1"]["image"] == plan.servers[0].image
    assert plan.servers[0].weights_url in theirs["weights-1"]["command"]


def test_a_server_gets_no_gpu_that_is_not_attested():
    services = read(node_compose(gpu=True))["services"]
    visible = {name: s["environment"]["NVIDIA_VISIBLE_DEVICES"] for name, s in services.items()}
    assert visible == {"gateway": "void", "model-1": "all", "weights-1": "void"}
    server = read(NODE)["services"]["model-1"]
    assert (server["environment"]["NVIDIA_VISIBLE_DEVICES"], server.get("devices")) == (
        "void",
        None,
    )
