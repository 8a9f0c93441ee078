"""Where a run keeps its work files and journal, and puts its output."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from mapmill.runner.parts import Output

if TYPE_CHECKING:
    from mapmill.runner.journal import Journal


class JournalStore(Protocol):
    """What the loop needs."""

    work_folder: str
    joins_parts: bool

    def read_journal(self) -> bytes: ...

    def append_journal(self, data: bytes, sync: bool) -> None: ...

    def freeing(self, locations: Sequence[str]) -> None:
        """These are about to go. Raise unless the work folder is still this runner's."""

    def publish(self, output: Output, journal: "Journal") -> None:
        """May be cut off at any point, and is then finished by a call with the same journal."""

    def rejected_path(self) -> str: ...


class OutputCommitter(JournalStore, Protocol):
    """The ground of a run whose user names the output."""

    # A local folder that lasts as long as the run.
    scratch: str

    def check(self) -> None:
        """Refuse an output that this run may not replace."""

    def open(self) -> None:
        """Take the work folder, or refuse if another run has it."""

    def clear(self) -> None:
        """Remove all work files, and the journal last."""

    def has_output(self) -> bool: ...

    def close(self, keep: bool, in_a_hurry: bool) -> None: ...
