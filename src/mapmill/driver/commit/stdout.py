"""Publish a run's output to standard output, when it has no `-o`."""

import sys
import tempfile

from mapmill.driver.commit.base import Output
from mapmill.driver.commit.local import concatenate
from mapmill.driver.journal import Journal
from mapmill.driver.work_files import WorkFolder
from mapmill.spec.errors import StorageError
from mapmill.spec.manifest import REJECTED_NAME
from mapmill.storage.local import os_errors, remove


class StdoutCommitter(WorkFolder):
    """Works in a temporary folder, and prints the parts in order."""

    def __init__(self) -> None:
        self._rejected_path = ""

    def check(self) -> None:
        pass

    def open(self) -> None:
        with os_errors("write in", tempfile.gettempdir()):
            super().__init__(tempfile.mkdtemp(prefix="mapmill-"))
        self.reset_scratch()

    def append_journal(self, data: bytes, sync: bool) -> None:
        """No journal is kept, since this run cannot be resumed."""

    def has_output(self) -> bool:
        return False

    def rejected_path(self) -> str:
        return self._rejected_path

    def publish(self, output: Output, journal: Journal) -> None:
        try:
            # Not sys.stdout, whose writes may be partial under PYTHONUNBUFFERED.
            with open(sys.stdout.fileno(), "wb", closefd=False) as sink:
                concatenate(output.parts, sink)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StorageError(f"cannot write to standard output: {error.strerror}") from error
        if output.rejected:
            descriptor, self._rejected_path = tempfile.mkstemp(REJECTED_NAME, "mapmill-")
            with os_errors("write", self._rejected_path), open(descriptor, "wb") as sink:
                concatenate(output.rejected, sink)

    def close(self, keep: bool, in_a_hurry: bool) -> None:
        remove(self.work_folder)
