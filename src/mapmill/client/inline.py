"""In-process execution, for `mr.test` and `mr check`."""

from collections.abc import Callable, Iterable
from typing import Any

from mapmill.columns import values
from mapmill.columns.pairs import Pairs
from mapmill.driver.driver import RunContext
from mapmill.formats.given import write_given
from mapmill.formats.writers import PairsWriter
from mapmill.job.model import Job
from mapmill.spec.events import Event
from mapmill.spec.job import InputFile, WorkerSetup
from mapmill.spec.tasks import TaskSpec
from mapmill.spec.units import MB
from mapmill.storage.attempt_files import AttemptFiles
from mapmill.storage.local import LocalStore
from mapmill.task.runner import TaskRunner
from mapmill.worker import status


def stored_records(
    source: str, records: Iterable[Any], folder: str, as_pairs: bool = False
) -> InputFile:
    file = AttemptFiles(LocalStore(), folder).create("records")
    if as_pairs:
        writer = PairsWriter(file)
        writer.write(Pairs(*values.fields(values.encode(list(map(values.snapshot, records))))))
        writer.close()
    else:
        write_given(file, source, records)
    return InputFile(source, file.commit().blob(folder), "pairs" if as_pairs else "given")


class InlineExecutor:
    """An executor that runs each attempt in the calling process, where a debugger can follow it."""

    remote, workers = False, 1
    notes: tuple[str, ...] = ()

    def __init__(
        self,
        job: Job | None,
        buffer_bytes: int = 64 * MB,
        modify: Callable[[Job], None] | None = None,
    ) -> None:
        """With `modify`, each task loads the job again and passes it to that function."""
        self._job, self._buffer_bytes, self._modify = job, buffer_bytes, modify
        self._events: list[Event] = []
        self.runner: TaskRunner | None = None

    def prepare(self, run_context: RunContext) -> None:
        self._setup = WorkerSetup(
            run_context.spec, self._buffer_bytes, run_context.scratch, urls=run_context.store.urls
        )

    def has_room(self) -> bool:
        return not self._events

    def start(self, task: TaskSpec) -> str:
        if self.runner is None or self._modify:
            page = status.SharedTaskStatus(bytearray(status.SIZE))
            self.runner = TaskRunner(self._setup, page, self._job, self._modify, keeps_errors=True)
        self.runner.run(task, self._events.append)
        return "this process"

    def cancel(self, attempt: str) -> None:
        pass

    def wait(self, waiting_tasks: int) -> list[Event]:
        events, self._events = self._events, []
        return events

    def stop(self) -> None:
        pass
