"""Watches each machine for twins, and keeps refusing one that has had them."""

import threading
import time
from pathlib import Path

from msgspec.structs import replace

from underseal._state.directory import ELSEWHERE, name_of, state_directory
from underseal_core.errors import FormatError, StateError, VerificationError
from underseal_core.protocol.service import LogTrust
from underseal_core.schema import digest, from_json, to_json
from underseal_core.verify import twins
from underseal_core.verify.twins import Moment, Sighting, Twins
from underseal_net.storage import files

MAX_MACHINES = 512  # Each sighting holds a quote.
_SPARE_RUNS = 4  # Remembered for a machine, beyond one for each of its names.


def moment() -> Moment:
    return Moment(time.monotonic(), time.time())


class TwinWatch:
    """Sightings stay in memory, as their order means nothing to another process. Proof is kept."""

    def __init__(self, trust: LogTrust) -> None:
        self._folder = state_directory() / "logs"
        self._name = name_of(trust)
        # By machine and then by run, each in the order last seen: a run's first and last sighting.
        self._seen: dict[str, dict[bytes, tuple[Sighting, ...]]] = {}
        self._unsaved: dict[str, Twins] = {}
        self._lock = threading.Lock()

    def observe(self, hardware_id: str, sighting: Sighting) -> None:
        """Fails the `key` check if the machine has ever had more runs than it now has names."""
        path = self._folder / f"{self._name}.twins-{digest(hardware_id.encode())[:16]}.json"
        with self._lock:
            proof = self._unsaved.get(hardware_id) or _read(path)
            kept = f"the statements are kept as proof in {path}"
            # A roster can lag behind a machine's new name, so proof counts against the newest.
            if proof is None or proof.runs <= sighting.names:
                proof = twins.find(hardware_id, self._remember(hardware_id, sighting))
                if proof is None or proof.runs <= sighting.names:
                    return
                self._unsaved[hardware_id] = proof
            if hardware_id in self._unsaved:
                try:
                    files.write_atomically(path, to_json(proof))
                    del self._unsaved[hardware_id]
                except StateError as error:
                    kept = f"the proof is not saved: {error}. {ELSEWHERE}"
        raise VerificationError(
            "key",
            f"its machine ran {proof.runs} gateways at once, and the roster allows it "
            f"{sighting.names}, so its host could give each user other keys and link their "
            f"prompts; {kept}",
        )

    def served(self, hardware_id: str, run: bytes, sent: Moment, received: Moment) -> None:
        """Notes that a run answered a prompt, for the machine's next challenge to be held against.

        Otherwise a host could give the challenges to each new copy, and leave the old ones serving.
        """
        with self._lock:
            runs = self._seen.get(hardware_id, {})
            if (known := runs.get(run)) and sent.monotonic > known[-1].sent.monotonic:
                runs[run] = known[0], replace(known[-1], sent=sent, received=received)

    def _remember(self, hardware_id: str, sighting: Sighting) -> list[Sighting]:
        runs = self._seen[hardware_id] = self._seen.pop(hardware_id, {})
        runs[sighting.run] = (*runs.pop(sighting.run, ())[:1], sighting)
        if len(runs) > sighting.names + _SPARE_RUNS:
            del runs[next(iter(runs))]
        if len(self._seen) > MAX_MACHINES:
            del self._seen[next(iter(self._seen))]
        return [each for run in runs.values() for each in run]


def _read(path: Path) -> Twins | None:
    try:
        return from_json(path.read_bytes(), Twins, "its content")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror}. {ELSEWHERE}") from None
    except FormatError as error:
        raise StateError(
            f"{path} is damaged: {error}. Restore it, or delete it to trust that machine again."
        ) from None
