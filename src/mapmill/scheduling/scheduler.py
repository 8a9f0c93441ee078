"""The state of a run: events come in, effects go out.

Invariant: a task has at most one accepted attempt, and only accepted attempts reach the plan. That
is what makes output and counters exactly-once.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from mapmill.scheduling.plan import Done, Outcome, Planning, Stage
from mapmill.scheduling.retries import History
from mapmill.scheduling.splits import Piece
from mapmill.spec.blob import Blob
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.events import BlockCut, Event, Failed, Finished, Lost, Progressed
from mapmill.spec.failure import Failure, too_many_rejected
from mapmill.spec.tasks import Block, Cut, Read, Split, Task


@dataclass(frozen=True)
class Write:
    location: str
    data: bytes


@dataclass(frozen=True)
class Free:
    """Nothing will read these files or folders again."""

    locations: Sequence[str]


@dataclass(frozen=True)
class Publish:
    outcome: Outcome
    rejected: Sequence[Blob]
    rejected_count: int


@dataclass(frozen=True)
class Abort:
    failure: Failure


Effect = Write | Free | Publish | Abort


@dataclass(frozen=True)
class Progress:
    stage: int
    label: str
    done_bytes: float
    total_bytes: int
    done_tasks: int
    total_tasks: int


@dataclass(slots=True)
class _Task:
    # Its place in the input: the piece's number, then the block's if it was cut from that piece.
    order: tuple[int, int]
    piece: Piece
    history: History | None = None
    done: Done | None = None
    blocks: int = 0


@dataclass(slots=True)
class _Attempt:
    task: _Task
    folder: str
    fraction: float = 0.0


@dataclass
class Tally:
    tasks: int = 0
    retries: int = 0
    rejected: int = 0


class Scheduler:
    def __init__(
        self,
        plan: Planning[Outcome],
        work_folder: str,
        max_attempts: int | None,
        skip_bad_records: int,
    ) -> None:
        self._plan, self._work_folder = plan, work_folder
        self._max_attempts, self._skip_bad_records = max_attempts, skip_bad_records
        self._running: dict[str, _Attempt] = {}
        self._stored: dict[int, list[str]] = {}
        self._rejected: list[Blob] = []
        self._claims = 0
        self.tally = Tally()
        self._begin(next(plan))

    def _begin(self, stage: Stage) -> None:
        self._stage = stage
        self._tasks = [_Task((at, -1), piece) for at, piece in enumerate(stage.pieces)]
        # Cuts go first, since other tasks come of them.
        self._queue = deque(
            sorted(self._tasks, key=lambda task: not isinstance(task.piece.work, Cut))
        )
        self._done_tasks = self._done_bytes = 0
        self._total_bytes = sum(piece.weight for piece in stage.pieces)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def claim(self) -> Task | None:
        if not self._queue:
            return None
        task = self._queue.popleft()
        self._claims += 1
        attempt = str(self._claims)
        folder = f"{self._work_folder}/{self._stage.number}/{attempt}"
        self._running[attempt] = _Attempt(task, folder)
        history = task.history or History()
        return Task(
            attempt, folder, task.piece.work, self._stage.route, history.watch, history.skip
        )

    def progress(self) -> Progress:
        partial = sum(each.fraction * each.task.piece.weight for each in self._running.values())
        done_bytes = min(self._done_bytes + partial, self._total_bytes)
        counts = self._done_tasks, len(self._tasks)
        return Progress(
            self._stage.number, self._stage.label, done_bytes, self._total_bytes, *counts
        )

    def handle(self, event: Event) -> list[Effect]:
        attempt = self._running.get(event.attempt)
        if attempt is None:
            return []  # Late and repeated reports are normal, and change nothing.
        match event:
            case Progressed():
                attempt.fraction = event.fraction
            case BlockCut():
                self._add_block(attempt, event.block)
            case Finished():
                del self._running[event.attempt]
                return self._accept(attempt.task, Done(attempt.folder, event.result))
            case Failed() | Lost():
                del self._running[event.attempt]
                return self._retry(attempt, event)
        return []

    def _add_block(self, attempt: _Attempt, block: Block) -> None:
        task, work = attempt.task, attempt.task.piece.work
        if not isinstance(work, Cut) or block.number != task.blocks:
            return
        task.blocks += 1
        blob = Blob(f"{attempt.folder}/{block.file.name}", block.file.size)
        whole = work.file
        split = Split(
            whole.source, blob, whole.format, None, 0, blob.size, block.first_line, block.header
        )
        piece = Piece(Read((split,)), int(block.share * task.piece.weight))
        self._tasks.append(_Task((task.order[0], block.number), piece))
        self._queue.append(self._tasks[-1])

    def _retry(self, attempt: _Attempt, event: Failed | Lost) -> list[Effect]:
        task = attempt.task
        history = task.history = task.history or History()
        if isinstance(event, Failed):
            failure = history.failed(event.failure, self._max_attempts)
        else:
            failure = history.lost(event, self._max_attempts)
        if failure:
            return self._abort(failure)
        self.tally.retries += 1
        self._queue.appendleft(task)
        return [] if isinstance(task.piece.work, Cut) else [Free([attempt.folder])]

    def _abort(self, failure: Failure) -> list[Effect]:
        self._queue.clear()
        self._running.clear()
        return [Abort(failure)]

    def _accept(self, task: _Task, done: Done) -> list[Effect]:
        task.done, work = done, task.piece.work
        self._done_tasks += 1
        self._done_bytes += 0 if isinstance(work, Cut) else task.piece.weight
        if rejected := done.result.rejected:
            self.tally.rejected += rejected.count
            if self.tally.rejected > self._skip_bad_records:
                return self._abort(too_many_rejected(rejected.last, self._skip_bad_records))
        effects: list[Effect] = []
        if isinstance(work, Read) and task.order[1] >= 0:
            effects.append(Free([work.splits[0].blob.location]))
        return effects + (self._next_stage() if self._done_tasks == len(self._tasks) else [])

    def _next_stage(self) -> list[Effect]:
        tasks = [task for task in self._tasks if not isinstance(task.piece.work, Cut)]
        results = [task.done for task in sorted(tasks, key=lambda task: task.order) if task.done]
        self.tally.tasks += len(results) if self._stage.label else 0
        self._stored[self._stage.number] = [
            blob.location for done in results for blob in done.blobs()
        ]
        for done in results:
            if rejected := done.result.rejected:
                self._rejected.append(
                    Blob(f"{done.folder}/{rejected.file.name}", rejected.file.size)
                )
        try:
            stage = self._plan.send(results)
        except StopIteration as end:
            return [Publish(end.value, self._rejected, self.tally.rejected)]
        except JobFailed as error:
            return self._abort(error.failure)
        except UsageError as error:
            return self._abort(Failure(str(error), usage=True))
        self._begin(stage)
        unused = [number for number in self._stored if number not in stage.keeps]
        return [
            *(Write(location, data) for location, data in stage.manifests.items()),
            *(Free(self._stored.pop(number)) for number in unused),
        ]
