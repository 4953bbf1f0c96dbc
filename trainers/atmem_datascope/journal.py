"""The action journal, from which a phone's state is rebuilt in another process."""

import os
from pathlib import Path

import msgspec

from atmem_datascope.files import VersionedDocument, translate_file_errors
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, EnvironmentGone

FORMAT_VERSION = 1


class JournalHeader(VersionedDocument):
    """The first line of a journal. `digest` detects a release that generates different data."""

    spec: str
    seed: int
    digest: str


class ActionJournal:
    """A JSON Lines file with a header and then each action, synced before it takes effect."""

    def __init__(self, path: Path) -> None:
        self._path, self._expected_size = path, 0

    def create_file(self, header: JournalHeader) -> None:
        """Create the journal, which must not exist yet, and write `header`."""
        with translate_file_errors(f"create a journal in {self._path.parent}"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600, exist_ok=False)
        self.append_entry(header)

    def append_entry(self, entry: JournalHeader | Action) -> None:
        """Append `entry` and sync it to disk.

        Raises:
            EnvironmentGone: Another process has appended to the journal. Replaying interleaved
                actions would produce a state that neither process observed.
        """
        with translate_file_errors(f"write {self._path}"), self._path.open("ab") as file:
            if file.tell() != self._expected_size:
                raise EnvironmentGone(
                    "Another process has appended to this phone's journal, so this run must stop."
                )
            self._expected_size += file.write(msgspec.json.encode(entry) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def recover_entries(self) -> tuple[JournalHeader, list[Action]]:
        """Read the journal, and truncate an incomplete last line, whose action never took effect.

        Returns:
            The header and the actions.

        Raises:
            EnvironmentGone: The journal is missing or corrupt.
            AtmemError: The journal has a newer format.
        """
        if not self._path.is_file():
            raise EnvironmentGone(f"Cannot resume the phone: there is no journal at {self._path}.")
        content = self._path.read_bytes()
        complete_lines, _, last_line = content.rpartition(b"\n")
        complete_lines = content if _is_json(last_line) else complete_lines
        header_line, *action_lines = complete_lines.split(b"\n")
        try:
            if (
                version := msgspec.json.decode(header_line, type=VersionedDocument).format
            ) > FORMAT_VERSION:
                raise AtmemError(
                    f"{self._path} has format {version}, from a newer release. Upgrade atmem-sdk."
                )
            header = msgspec.json.decode(header_line, type=JournalHeader)
            actions = [
                msgspec.json.decode(line, type=Action) for line in action_lines if line.strip()
            ]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise EnvironmentGone(
                f"{self._path} is corrupt, or is not a phone's journal: {error}"
            ) from error
        if content != complete_lines + b"\n":
            with self._path.open("r+b") as file:
                file.seek(len(complete_lines))
                file.write(b"\n")
                file.truncate()
        self._expected_size = len(complete_lines) + 1
        return header, actions


def _is_json(line: bytes) -> bool:
    try:
        return bool(msgspec.json.decode(line))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
