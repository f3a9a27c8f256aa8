"""Keeps a run from being resumed wrongly when its clients keep their state in files.

A checkpoint does not hold those files. They are ahead of it by whatever ran after it, and each
redo would change them again. If the app makes a new folder at each start, they are lost instead.
"""

from umbel.errors import InputError
from umbel.runs.events import ClientFiles
from umbel.runs.folder import RunFolder
from umbel.simulation.redo import FilesMovedError

EVENT = "client_files"


class RecordedFiles:
    """What a run's events say of its clients' files."""

    def __init__(self, folder: RunFolder) -> None:
        records = [event for event in folder.events() if event.get("event") == EVENT]
        self.state_file = next((r.get("path") for r in records if r.get("is_state")), None)
        self._folders = {record.get("path") for record in records if not record.get("is_state")}
        self._run = folder.path

    def has(self, event: ClientFiles) -> bool:
        """Whether the run had recorded as much before."""
        return bool(self.state_file) if event.is_state else event.path in self._folders

    def refusal(self, state_file: object) -> InputError:
        """The error for a resume that such a file would spoil."""
        return InputError(
            f"cannot resume {self._run}: its clients keep state in files, such as {state_file}, "
            "which checkpoints do not hold. Start a new run without those files, or if they do "
            "not affect the training, add --force. State in context.state can be resumed"
        )

    def check_redo(self, event: ClientFiles) -> None:
        """Raise if the clients of a redone round use their files otherwise than they had."""
        if event.is_state:
            raise self.refusal(event.path)
        if self._folders and not self.has(event):
            raise FilesMovedError(event.path)
