"""A run's progress and outcome, as dataclasses so that the server's API can describe them."""

from dataclasses import dataclass
from typing import Literal

from mapmill.spec.failure import Failure, Place
from mapmill.spec.metrics import TaskMetrics


@dataclass(frozen=True)
class Summary:
    """What `--json` prints. Fields may be added, and are never renamed or removed."""

    output: str | None
    output_format: str
    seconds: float
    workers: int
    input_files: int
    input_bytes: int
    input_records: int
    output_parts: int
    output_bytes: int
    output_pairs: int
    tasks: int
    resumed_tasks: int
    reused_tasks: int
    retries: int
    rejected: int
    rejected_file: str | None
    counters: dict[str, int | float]
    notes: list[str]
    findings: list[str]
    # The output has None as a key, and no bare records.
    null_keys: bool = False


@dataclass(frozen=True)
class Fault:
    """Why a job failed, and at which record or key."""

    message: str
    source: str | None
    line: int | None
    record: str | None
    traceback: str | None
    wrong_call: bool
    # `mr debug` can make the failing call again.
    replayable: bool

    @staticmethod
    def of(failure: Failure) -> "Fault":
        place = failure.place or Place("")
        return Fault(
            failure.message,
            place.source or None,
            place.line,
            place.text or None,
            failure.traceback or None,
            failure.usage,
            failure.capsule is not None,
        )

    def failure(self) -> Failure:
        place = Place(self.record or "", self.source or "", self.line)
        return Failure(self.message, place, self.traceback or "", usage=self.wrong_call)


# In place of a stage's number, for what a server's client does before and after.
UPLOADING, DOWNLOADING = -1, -2


@dataclass(frozen=True)
class Progress:
    """How far a stage has come."""

    stage: int
    label: str
    done_bytes: float
    total_bytes: int
    done_tasks: int
    total_tasks: int
    # The steps whose reducer or mapper it runs.
    steps: tuple[str, ...] = ()
    # Once it has finished.
    figures: TaskMetrics | None = None

    @property
    def share(self) -> float:
        return (
            1 if self.done_tasks == self.total_tasks else self.done_bytes / (self.total_bytes or 1)
        )


@dataclass(frozen=True)
class StepNode:
    """A step in the job's graph."""

    name: str
    # Empty means the step before.
    inputs: tuple[str, ...]
    sides: tuple[str, ...]
    shuffles: bool
    looped: bool


@dataclass
class StageRecord:
    """A stage in a run's history."""

    progress: Progress
    started_s: float
    ended_s: float | None = None


AttemptState = Literal["running", "succeeded", "failed", "lost", "stopped"]


@dataclass(slots=True)
class AttemptRecord:
    """An attempt in a run's history."""

    name: str
    stage: int
    # Its number in the stage; for a block of a rechunked file, as in "3.1".
    task: str
    worker: str
    backup: bool
    started_s: float
    ended_s: float | None = None
    state: AttemptState = "running"
    message: str = ""
