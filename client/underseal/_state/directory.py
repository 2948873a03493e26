"""Where the client keeps what must outlive a process."""

import os
from pathlib import Path

import platformdirs

from underseal_core.protocol.service import LogTrust
from underseal_core.schema import digest
from underseal_core.verify.witnesses import policy_of

ELSEWHERE = "Set UNDERSEAL_STATE_DIR to a folder that this program can write and that is kept."


def state_directory() -> Path:
    if chosen := os.environ.get("UNDERSEAL_STATE_DIR"):
        return Path(chosen).absolute()
    return platformdirs.user_state_path("underseal", appauthor=False)


def name_of(trust: LogTrust) -> str:
    """Names a service's state after its log's key, so that no other service can claim it."""
    return digest(policy_of(trust).logs[0].key.vkey.encode())[:32]
