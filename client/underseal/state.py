"""Where the client keeps what must outlive a process."""

import os
from pathlib import Path


def directory() -> Path:
    if chosen := os.environ.get("UNDERSEAL_STATE_DIR"):
        return Path(chosen).absolute()
    import platformdirs

    return platformdirs.user_state_path("underseal", appauthor=False)
