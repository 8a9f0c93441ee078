"""The tasks of the running stage: which wait, run, are retried or get a backup."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from msgspec.structs import replace

from mapmill.scheduler.accepted import AcceptedAttempts
from mapmill.scheduler.splits import TaskInput
from mapmill.scheduler.stages import Stage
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
    """Decides whether a task is retried. Each method returns why to give up, or None to retry."""

    failures: list[Place | None] = field(default_factory=list)
    losses: int = 0
    out_of_memory: int = 0
    deaths: Counter[UserCall] = field(default_factory=Counter)
    watch: bool = False
    skip: tuple[UserCall, ...] = ()

    def failed(self, failure: Failure, max_attempts: int | None) -> Failure | None:
        same_record = failure.place is not None and failure.place in self.failures
        self.failures.append(failure.place)
        exhausted = len(self.failures) >= (max_attempts or FAILED_TRIES)
        return failure if failure.final or same_record or exhausted else None

    def lost(self, event: Lost, max_attempts: int | None) -> Failure | None:
        tries = max_attempts or _LOST_TRIES
        self.losses += 1
        self.out_of_memory += event.out_of_memory
        # A watched attempt notes each record before its call, to name the one that crashes it.
        # That is slow, so a single kill from outside does not turn it on.
        self.watch |= event.crashed or self.losses >= min(2, tries - 1)
        if event.call and event.skippable and not event.out_of_memory:
            self.deaths[event.call] += 1
            # One crash may be chance, and a kill may well come from outside. A crashed batch is
            # only retried in halves, which drops no record, so there one crash is enough.
            needed = min(2, tries) if event.crashed else max(tries, FAILED_TRIES)
            if self.deaths[event.call] >= (1 if event.call.count > 1 else needed):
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

    index: TaskIndex
    input: TaskInput
    retries: RetryState | None = None
    running: list["Attempt"] = field(default_factory=list)

    @property
    def is_rechunk(self) -> bool:
        return isinstance(self.input.work, Rechunk)

    @property
    def block_location(self) -> str | None:
        """The file that it reads, if that is a block of a rechunked file."""
        return None if self.index[1] == WHOLE else splits_of(self.input.work)[0].blob.location


@dataclass(slots=True, eq=False)
class Attempt:
    """One running try of a task."""

    name: str
    task: PendingTask
    folder: str
    started_s: float
    heard_s: float
    moved_s: float
    fraction: float = 0.0
    backed_up: bool = False


class TaskSet:
    """The queue and the running attempts of one stage."""

    def __init__(self, stage: Stage, accepted: AcceptedAttempts) -> None:
        self.stage, self._accepted = stage, accepted
        self.running: dict[str, Attempt] = {}
        inputs = list(enumerate(stage.inputs))
        tasks = [
            PendingTask((at, WHOLE), task_input)
            for at, task_input in inputs
            if not accepted.of_input(stage, at)
        ]
        # Rechunk tasks go first, since their blocks become more tasks.
        self._queue = deque(sorted(tasks, key=lambda task: not task.is_rechunk))
        self._stragglers: deque[Attempt] = deque()
        self._blocks: set[TaskIndex] = set()
        self._seconds_per_byte: list[float] = []
        self.unfinished, self._tasks = len(tasks), len(inputs)
        self._total_bytes = sum(task_input.weight for task_input in stage.inputs)
        self._done_bytes = self._total_bytes - sum(task.input.weight for task in tasks)

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._stragglers)

    def next_task(self) -> PendingTask | None:
        if self._queue:
            return self._queue.popleft()
        while self._stragglers:
            attempt = self._stragglers.popleft()
            if attempt.task.running == [attempt] and not attempt.backed_up:
                attempt.backed_up = True
                return attempt.task
        return None

    def begin(self, name: str, task: PendingTask, now_s: float) -> Attempt:
        folder = self._accepted.folder(self.stage.number, name)
        self.running[name] = attempt = Attempt(name, task, folder, now_s, now_s, now_s)
        task.running.append(attempt)
        return attempt

    def end(self, attempt: Attempt) -> None:
        del self.running[attempt.name]
        attempt.task.running.remove(attempt)

    def requeue(self, task: PendingTask) -> None:
        if not task.running:
            self._queue.appendleft(task)

    def finish(self, attempt: Attempt, now_s: float) -> None:
        self.unfinished -= 1
        if not attempt.task.is_rechunk:
            weight = attempt.task.input.weight
            self._done_bytes += weight
            self._seconds_per_byte.append((now_s - attempt.started_s) / (weight or 1))

    def add_block(self, attempt: Attempt, block: Block) -> Iterator[str]:
        """Queue a task for a new block. Yields its location if no task needs it."""
        rechunk, index = attempt.task.input, (attempt.task.index[0], block.number)
        if not isinstance(rechunk.work, Rechunk) or index in self._blocks:
            return
        self._blocks.add(index)
        blob = block.file.blob(attempt.folder)
        weight, whole = int(block.share * rechunk.weight), rechunk.work.file
        if self._accepted.has(self.stage.number, index):
            self._done_bytes += weight
            yield blob.location
            return
        split = Split(
            whole.source,
            blob,
            whole.format,
            None,
            0,
            blob.size,
            block.first_line,
            block.header,
            partition=whole.partition,
        )
        split = replace(split, input_name=whole.input_name)
        self._queue.append(PendingTask(index, TaskInput(Read((split,)), weight)))
        self.unfinished += 1
        self._tasks += 1

    def find_stragglers(self, now_s: float) -> None:
        self._stragglers.clear()
        if self._queue:
            return
        usual = median(self._seconds_per_byte) if self._seconds_per_byte else float("inf")
        for attempt in self.running.values():
            if attempt.backed_up or len(attempt.task.running) > 1:
                continue
            slow_s = max(2 * usual * (attempt.task.input.weight or 1), _STRAGGLER_S)
            if now_s - attempt.moved_s >= _STRAGGLER_S or now_s - attempt.started_s >= slow_s:
                self._stragglers.append(attempt)

    def describe(self, task: PendingTask) -> str:
        splits = splits_of(task.input.work)
        reading = f", which reads {splits[0].source}," if splits else ""
        return f"task {task.index[0]} of {self.stage.label or 'planning'}{reading}"

    def progress(self) -> Progress:
        tasks = {attempt.task for attempt in self.running.values() if not attempt.task.is_rechunk}
        partial = sum(
            task.input.weight * max(each.fraction for each in task.running) for task in tasks
        )
        done_bytes = min(self._done_bytes + partial, self._total_bytes)
        counts = self._tasks - self.unfinished, self._tasks
        stage = self.stage
        return Progress(
            stage.number,
            stage.label,
            done_bytes,
            self._total_bytes,
            *counts,
            stage.steps,
            output=stage.route.output,
        )
