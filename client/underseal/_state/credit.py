"""The credit for draws on disk, so that restarting an app gives the relay no more of them."""

from collections.abc import Callable

from underseal._state.directory import ELSEWHERE, name_of, state_directory
from underseal_core.choice import Account, Credit
from underseal_core.protocol.service import LogTrust
from underseal_core.schema import digest
from underseal_net.storage.record_file import Stored

_ADVICE = "Delete it to start with full credit."
_FULL = Credit(1)


class StoredAccount(Account):
    """One model's, shared by all processes. While nothing fails, it is not locked or written."""

    def __init__(self, trust: LogTrust, model: str) -> None:
        name = f"{name_of(trust)}-{digest(model.encode())[:16]}.state"
        self._file = Stored(state_directory() / "credit" / name, Credit, _ADVICE, ELSEWHERE)

    def change(self, change: Callable[[Credit], Credit]) -> Credit:
        known = self._file.read() or _FULL
        if change(known) == known:
            return known
        with self._file.locked():
            changed = change(self._file.read() or _FULL)
            self._file.write(changed)
        return changed
