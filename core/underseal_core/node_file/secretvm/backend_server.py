"""Holds a model server in a remote backend's compose file to that server's profile."""

import re
from collections.abc import Iterator
from itertools import takewhile

from underseal_core.node_file.common.compare import Problems
from underseal_core.node_file.common.servers import PROFILES, Options, Profile, allows, is_flag
from underseal_core.node_file.common.yaml_source import Document, Place, entries
from underseal_core.node_file.secretvm import fetching, node
from underseal_core.protocol.manifest import Server

# The place, name and value of a flag or a variable.
Setting = tuple[Place, str, str | None]


def assignments(entrypoint: list[str]) -> list[str] | None:
    """The `NAME=value` words after `env -i`, or None if the entry point starts otherwise."""
    if entrypoint[: len(node.ENV)] != node.ENV:
        return None
    return list(takewhile(re.compile(r"[A-Za-z_]\w*=").match, entrypoint[len(node.ENV) :]))


def problems(document: Document, service: Place, server: Server) -> Problems:
    profile = PROFILES[server]
    command, entrypoint = (*service, "command"), (*service, "entrypoint")
    if not isinstance(document.get(command), list):
        yield command, f"must be a list of {server}'s arguments, one to an item"
        return
    words = list(enumerate(document.words(command)))
    if profile.operand:
        example, pattern = profile.operand
        if words and re.fullmatch(pattern, words[0][1]):
            del words[0]
        else:
            yield command, f"must start with an argument like {example}"

    source = (*service, "environment")
    variables: list[Setting] = [
        ((*source, name), str(name), str(value)) for name, value in entries(document.get(source))
    ]
    unused: list[Setting] = []
    if document.get(entrypoint) is not None:
        first, start = document.words(entrypoint), len(node.ENV)
        given = assignments(first)
        programs = list(profile.program), [*fetching.WAITING, *profile.program]
        if given is None or first[start + len(given) :] not in programs:
            wanted = " ".join((*node.ENV, "NAME=value...", *profile.program))
            yield entrypoint, f"must be absent, or the list `{wanted}`"
            return
        # The server then gets only these, and `environment` may also blank what `env_file` sets.
        unused, source = [each for each in variables if each[2]], entrypoint
        variables = [
            ((*source, index), *word.partition("=")[::2]) for index, word in enumerate(given, start)
        ]

    patterns = _patterns(profile)
    flags = list(_flags(words, command, patterns))
    for group, kind in ((flags, True), (variables, False), (unused, False)):
        for place, name, value in group:
            if name not in patterns or is_flag(name) != kind:
                yield place, f"`{name:.80}` is not allowed: not known to be safe for {server}"
            elif not allows(patterns, name, value):
                yield place, f"`{name}` must have {_value(profile, name, patterns)}"
    named = {name for _, name, _ in (*flags, *variables)}
    for name, value in profile.required.items():
        if name not in named:
            missing = name if value is None else f"{name}{' ' if is_flag(name) else '='}{value}"
            reason = f"{server} must keep no log, share no cache and fetch nothing"
            yield command if is_flag(name) else source, f"lacks `{missing}`: {reason}"
    if server == "llama.cpp" and "--parallel" not in named:
        yield command, "lacks `--parallel`, so one long prompt would fail everyone's"


def _patterns(profile: Profile) -> Options:
    fixed = {**profile.required, **profile.image_environment, **node.WITH_GPU}
    return {
        **{name: value and re.escape(value) for name, value in fixed.items()},
        **profile.backend,
        **profile.tuning,
        "HOME": "/tmp",
        "NVIDIA_VISIBLE_DEVICES": "all|void",
        **({profile.api_key: ".+"} if profile.api_key else {}),
    }


def _flags(words: list[tuple[int, str]], command: Place, patterns: Options) -> Iterator[Setting]:
    """Reads a command's flags. An unknown word comes out as a flag, so that it is refused."""
    rest = iter(words)
    for index, word in rest:
        name, equals, value = word.partition("=")
        if patterns.get(name) and not equals:
            yield (*command, index), name, next(rest, (0, None))[1]
        else:
            yield (*command, index), name, value if equals else None


def _value(profile: Profile, name: str, patterns: Options) -> str:
    if exact := {**profile.required, **profile.image_environment}.get(name):
        return f"the value {exact}"
    return f"a value that matches {patterns[name]}" if patterns[name] else "no value"
