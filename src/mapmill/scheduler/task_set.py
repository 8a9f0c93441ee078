"""Whether a task that has gone wrong is tried again.

The tasks of the stage that is running: which wait, which run, and which deserve a backup.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from mapmill.scheduler.accepted import AcceptedAttempts
from mapmill.scheduler.planner import Stage
from mapmill.scheduler.splits import TaskInput
from mapmill.spec.events import Lost
from mapmill.spec.failure import Failure, Place
from mapmill.spec.journal import WHOLE, TaskIndex
from mapmill.spec.summary import Progress
from mapmill.spec.tasks import Block, Read, Rechunk, Split, UserCall, splits_of
from mapmill.spec.units import plural

# An attempt that raised has failed, which is usually the code's doing. One whose process died is
# lost, which is usually not.
FAILED_TRIES, _LOST_TRIES = 3, 10
_OUT_OF_MEMORY_TRIES = 2
# Before this, a backup would cost more than it could save.
_STRAGGLER_S = 10


@dataclass(slots=True)
class RetryState:
    """What has gone wrong with one task. Each method returns why to give up, or None to retry."""

    failures: list[Place | None] = field(default_factory=list)
    losses: int = 0
    out_of_memory: int = 0
    deaths: Counter[UserCall] = field(default_factory=Counter)
    watch: bool = False
    skip: tuple[UserCall, ...] = ()

    def failed(self, failure: Failure, max_attempts: int | None) -> Failure | None:
        same_record = failure.place is not None and failure.place in self.failures
        self.failures.append(failure.place)
        spent = len(self.failures) >= (max_attempts or FAILED_TRIES)
        return failure if failure.final or same_record or spent else None

    def lost(self, event: Lost, max_attempts: int | None) -> Failure | None:
        tries = max_attempts or _LOST_TRIES
        self.losses += 1
        self.out_of_memory += event.out_of_memory
        # Watching is slow, so one death that came from outside is not enough to begin it.
        self.watch |= event.crashed or self.losses >= min(2, tries - 1)
        if event.call and event.skippable and not event.out_of_memory:
            self.deaths[event.call] += 1
            # One crash may be chance, and a kill may well come from outside. Halving a batch
            # loses nothing, so that needs no second opinion.
            proof = min(2, tries) if event.crashed else max(tries, FAILED_TRIES)
            if self.deaths[event.call] >= (1 if event.call.count > 1 else proof):
                self.skip += (event.call,)
                self.losses = 0
                return None
        if self.out_of_memory >= min(_OUT_OF_MEMORY_TRIES, tries):
            message = (
                "the system ran out of memory and killed a worker: lower --memory or --workers, "
                "or hold less in the job's own code"
            )
            return Failure(message, event.place)
        if self.losses < tries:
            return None
        advice = (
            "; a second attempt would name the record" if tries == 1 and not event.place else ""
        )
        return Failure(
            f"a worker {event.how} ({plural(self.losses, 'attempt')}){advice}", event.place
        )


@dataclass(slots=True, eq=False)
class PendingTask:
    """A task of the stage that has no accepted attempt yet."""

    order: TaskIndex
    piece: TaskInput
    history: RetryState | None = None
    running: list["Attempt"] = field(default_factory=list)

    @property
    def is_cut(self) -> bool:
        return isinstance(self.piece.work, Rechunk)

    @property
    def block_location(self) -> str | None:
        """The file that it reads, if that is a block of a cut."""
        return None if self.order[1] == WHOLE else splits_of(self.piece.work)[0].blob.location


@dataclass(slots=True, eq=False)
class Attempt:
    name: str
    slot: PendingTask
    folder: str
    started_s: float
    heard_s: float
    moved_s: float
    fraction: float = 0.0
    backed_up: bool = False


class TaskSet:
    def __init__(self, stage: Stage, accepted_attempts: AcceptedAttempts) -> None:
        self.stage, self._accepted_attempts = stage, accepted_attempts
        self.running: dict[str, Attempt] = {}
        pieces = list(enumerate(stage.pieces))
        slots = [
            PendingTask((at, WHOLE), piece)
            for at, piece in pieces
            if not accepted_attempts.of_piece(stage, at)
        ]
        # Cuts go first, since other tasks come of them.
        self._queue = deque(sorted(slots, key=lambda slot: not slot.is_cut))
        self._stragglers: deque[Attempt] = deque()
        self._blocks: set[TaskIndex] = set()
        self._seconds_per_byte: list[float] = []
        self.unfinished, self._tasks = len(slots), len(pieces)
        self._total_bytes = sum(piece.weight for piece in stage.pieces)
        self._done_bytes = self._total_bytes - sum(slot.piece.weight for slot in slots)

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._stragglers)

    def next_slot(self) -> PendingTask | None:
        if self._queue:
            return self._queue.popleft()
        while self._stragglers:
            attempt = self._stragglers.popleft()
            if attempt.slot.running == [attempt] and not attempt.backed_up:
                attempt.backed_up = True
                return attempt.slot
        return None

    def begin(self, name: str, slot: PendingTask, now_s: float) -> Attempt:
        folder = self._accepted_attempts.folder(self.stage.number, name)
        self.running[name] = attempt = Attempt(name, slot, folder, now_s, now_s, now_s)
        slot.running.append(attempt)
        return attempt

    def end(self, attempt: Attempt) -> None:
        del self.running[attempt.name]
        attempt.slot.running.remove(attempt)

    def requeue(self, slot: PendingTask) -> None:
        if not slot.running:
            self._queue.appendleft(slot)

    def finish(self, attempt: Attempt, now_s: float) -> None:
        self.unfinished -= 1
        if not attempt.slot.is_cut:
            weight = attempt.slot.piece.weight
            self._done_bytes += weight
            self._seconds_per_byte.append((now_s - attempt.started_s) / (weight or 1))

    def add_block(self, attempt: Attempt, block: Block) -> Iterator[str]:
        """Make a task of a block, unless that has been done. Yields its location if it is spare."""
        cut, order = attempt.slot.piece, (attempt.slot.order[0], block.number)
        if not isinstance(cut.work, Rechunk) or order in self._blocks:
            return
        self._blocks.add(order)
        blob = block.file.blob(attempt.folder)
        weight, whole = int(block.share * cut.weight), cut.work.file
        if self._accepted_attempts.has(self.stage.number, order):
            self._done_bytes += weight
            yield blob.location
            return
        split = Split(
            whole.source, blob, whole.format, None, 0, blob.size, block.first_line, block.header
        )
        self._queue.append(PendingTask(order, TaskInput(Read((split,)), weight)))
        self.unfinished += 1
        self._tasks += 1

    def find_stragglers(self, now_s: float) -> None:
        self._stragglers.clear()
        if self._queue:
            return
        usual = median(self._seconds_per_byte) if self._seconds_per_byte else float("inf")
        for attempt in self.running.values():
            if attempt.backed_up or len(attempt.slot.running) > 1:
                continue
            slow_s = max(2 * usual * (attempt.slot.piece.weight or 1), _STRAGGLER_S)
            if now_s - attempt.moved_s >= _STRAGGLER_S or now_s - attempt.started_s >= slow_s:
                self._stragglers.append(attempt)

    def describe(self, slot: PendingTask) -> str:
        splits = splits_of(slot.piece.work)
        reading = f", which reads {splits[0].source}," if splits else ""
        return f"task {slot.order[0]} of {self.stage.label or 'planning'}{reading}"

    def progress(self) -> Progress:
        slots = {attempt.slot for attempt in self.running.values() if not attempt.slot.is_cut}
        partial = sum(
            slot.piece.weight * max(each.fraction for each in slot.running) for slot in slots
        )
        done_bytes = min(self._done_bytes + partial, self._total_bytes)
        counts = self._tasks - self.unfinished, self._tasks
        stage = self.stage
        return Progress(
            stage.number, stage.label, done_bytes, self._total_bytes, *counts, stage.steps
        )
