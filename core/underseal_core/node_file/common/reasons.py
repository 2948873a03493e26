"""Why a key is refused or required. These only explain: the layout decides."""

from underseal_core.node_file.common.yaml_source import Place

_OUTSIDE = "brings in content that is not measured"
_SHARED = "would share a namespace with the VM or another container"
_CODE = "would change what the pinned image runs"

UNKNOWN = "only known-safe keys are released"
NO_DIGEST = "an image needs its digest, as in name@sha256:<64 hex digits>"
LISTED_VARIABLES = "write NAME: value; in a list, a bare name takes its value from the host"

# No service has these keys, whatever else the file says.
NEVER = {
    "build": "builds an image that no digest pins",
    "include": _OUTSIDE,
    "extends": _OUTSIDE,
    "label_file": _OUTSIDE,
    "configs": "files are not measured, and inline ones fail on a read-only root",
    "secrets": _OUTSIDE,
    "profiles": "lets the unmeasured environment choose which services run",
    "privileged": "gives a container the whole VM",
    "cap_add": "no service needs a capability",
    "use_api_socket": "the Docker socket gives a container the whole VM",
    "network_mode": _SHARED,
    "pid": _SHARED,
    "ipc": _SHARED,
    "uts": _SHARED,
    "cgroup": _SHARED,
    "userns_mode": _SHARED,
    "volumes_from": "would share another container's storage",
    "post_start": _CODE,
    "pre_stop": _CODE,
}

# These have one right value in each service, or are absent.
FIXED = {
    "ports": "only the gateway may publish a port, and only its own",
    "devices": "only the gateway gets its provider's device, and only a model server the GPUs",
    "deploy": "only a model server gets GPUs, and only with hardware.gpu, which attests them",
    "volumes": "no bind mount or writable storage beyond quotes, secrets, weights and tokens",
    "networks": "a model server is alone with the gateway on an internal network",
    "network_mode": "only the step that checks a verity volume has it, as none",
    "dns": "a model server must not reach a name server",
    "logging": "a model server's logs can hold prompts, and the platform can publish logs",
    "read_only": "a container must not keep what it sees",
    "tmpfs": "a container must not keep what it sees",
    "ulimits": "a core dump would hold prompts, and a small stack lets one user end a server",
    "command": "other arguments could log prompts, share a cache or load unchecked weights",
    "environment": "other variables could log prompts, load code or come from the host",
    "depends_on": "a model server starts only after its weights are checked",
    "restart": "a model server always comes back, and the weights' step runs once a boot",
    "attach": "a model server's output can hold prompts, and the host can read Compose's",
    "entrypoint": "a first program drops unmeasured variables, and waits for checked weights",
    "healthcheck": "it would run other code, or run with unmeasured variables",
    "env_file": "SecretVM gives each service this one file, and no other is known to be safe",
    "x-secretvm": "it closes the VM's logs, and leaves its compose file open to readers",
    "image": "weights are checked by the gateway's own image",
    "user": "each service runs with the fewest privileges",
    "cap_drop": "each service runs with the fewest privileges",
    "security_opt": "each service runs with the fewest privileges",
}


def variable(text: str) -> str:
    return f"`{text}` is not allowed: Compose fills in variables from the unmeasured environment."


def of_key(place: Place) -> str:
    key = place[2] if place[0] == "services" and len(place) > 2 else place[0]
    return FIXED.get(str(key), UNKNOWN)
