"""Where a run keeps its work files and journal, and puts its output."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from mapmill.scheduling.effects import Publish
from mapmill.spec.blob import Blob

if TYPE_CHECKING:
    from mapmill.runner.journal import Journal


class Site(Protocol):
    work_folder: str
    # A local folder that lasts as long as the run.
    scratch: str
    joins_parts: bool

    def check(self) -> None:
        """Refuse an output that this run may not replace."""

    def open(self) -> None:
        """Take the work folder, or refuse if another run has it."""

    def read_journal(self) -> bytes: ...

    def append_journal(self, data: bytes, sync: bool) -> None: ...

    def clear(self) -> None:
        """Remove all work files, and the journal last."""

    def free(self, locations: Sequence[str]) -> None: ...

    def first_damaged(self, files: Mapping[Blob, int | None], read: bool) -> Blob | None: ...

    def publish(self, order: Publish, journal: "Journal") -> None:
        """May be cut off at any point, and is then finished by a call with the same journal."""

    def has_output(self) -> bool: ...

    def rejected_path(self) -> str: ...

    def close(self, keep: bool, in_a_hurry: bool) -> None: ...
