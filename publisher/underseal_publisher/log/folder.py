"""The part of a publisher's folder that holds no secret."""

from pathlib import Path

from underseal_core.errors import ConfigError, FormatError, StateError
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.release_log import entries
from underseal_core.tlog import checkpoint, note, tiles
from underseal_net.storage import files


class PublicFolder:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.service_path = directory / "service.toml"
        self.log_directory = directory / "log"
        if not self.log_directory.exists() and not (directory / "private").exists():
            raise ConfigError(f"{directory} holds no log; `underseal-publisher init` makes one")

    def token_keys(self) -> TokenKeys | None:
        """Returns the token keys of the manifest that is served."""
        try:
            size = checkpoint.parse(note.parse(files.read(self.log_directory / "checkpoint"))).size
            bundle = tiles.last_bundle(size)
            path = self.log_directory / bundle.path
            if not path.exists():
                path = self.log_directory / bundle.full.path
            entry = tiles.entries(files.read(path, tiles.MAX_BUNDLE))[bundle.width - 1]
            return entries.read(entry).tokens
        except (FormatError, IndexError) as error:
            raise StateError(f"{self.log_directory} is damaged: {error}") from None
