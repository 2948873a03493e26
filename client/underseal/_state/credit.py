"""The credit for draws on disk, so that restarting an app gives the relay no more of them."""

from collections.abc import Callable

from underseal._state.directory import ELSEWHERE, name_of, state_directory
from underseal_core.choice import Account, Credit
from underseal_core.protocol.service import LogTrust
from underseal_net.storage.record_file import Stored

_ADVICE = "Delete it to start with full credit."
_FULL = Credit(1)


class StoredAccount(Account):
    """Shared by all processes. While nothing fails, it is neither locked nor written."""

    def __init__(self, trust: LogTrust) -> None:
        path = state_directory() / "credit" / f"{name_of(trust)}.state"
        self._file = Stored(path, Credit, _ADVICE, ELSEWHERE)

    def change(self, change: Callable[[Credit], Credit]) -> Credit:
        known = self._file.read() or _FULL
        if change(known) == known:
            return known
        with self._file.locked():
            changed = change(self._file.read() or _FULL)
            self._file.write(changed)
        return changed
