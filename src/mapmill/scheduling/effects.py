"""The scheduler's orders. They are carried out in the order given, so a Save comes first."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mapmill.scheduling.plan import PlanResult
from mapmill.spec.blob import Blob
from mapmill.spec.events import Event
from mapmill.spec.failure import Failure
from mapmill.spec.journal import Entry


@dataclass(frozen=True, slots=True)
class Save:
    entry: Entry


@dataclass(frozen=True)
class Write:
    location: str
    data: bytes


@dataclass(frozen=True)
class Stop:
    attempt: str
    # Set if it has gone wrong, and is not merely spare.
    cause: Event | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Free:
    """Nothing will read these again. A location that ends in a slash is a folder."""

    locations: Sequence[str]
    # The journal must reach the disk first, or a power cut would leave it pointing at nothing.
    after_sync: bool = False


@dataclass(frozen=True)
class Publish:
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
    failure: Failure


Effect = Save | Write | Stop | Free | Publish | Abort
