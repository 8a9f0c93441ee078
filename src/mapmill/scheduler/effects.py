"""The effects that the scheduler returns, and that the driver performs in their order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mapmill.scheduler.stages import PlanResult
from mapmill.spec.blob import Blob
from mapmill.spec.events import (
    Event,
)
from mapmill.spec.failure import Failure
from mapmill.spec.journal import Entry


@dataclass(frozen=True, slots=True)
class Save:
    """Append an entry to the journal."""

    entry: Entry


@dataclass(frozen=True)
class Write:
    """Store a stage's manifest."""

    location: str
    data: bytes


@dataclass(frozen=True)
class Stop:
    """Cancel a running attempt."""

    attempt: str
    # Set if it has gone wrong, rather than being no longer needed.
    cause: Event | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Free:
    """Delete work files that nothing will read again. A location ending in a slash is a folder."""

    locations: Sequence[str]
    # The journal must reach the disk first, or a power cut would leave it pointing at nothing.
    after_sync: bool = False


@dataclass(frozen=True)
class Publish:
    """Commit the finished job's output."""

    outcome: PlanResult
    rejected: dict[Blob, int | None]
    rejected_count: int

    def files(self) -> dict[Blob, int | None]:
        """All that goes into the output, each with its checksum if it has one."""
        parts = {
            blob: file.checksum
            for done in self.outcome.parts
            for blob, file in zip(done.blobs(), done.result.files, strict=True)
        }
        return parts | self.rejected


@dataclass(frozen=True)
class Abort:
    """Fail the job."""

    failure: Failure


Effect = Save | Write | Stop | Free | Publish | Abort
