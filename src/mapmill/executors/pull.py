"""The executor whose workers, on any machine, ask for tasks over HTTP."""

import queue
from contextlib import suppress

from mapmill.executors.desk import FEWEST_PLANNED_WORKERS, TaskBroker
from mapmill.executors.grants import AttemptLease
from mapmill.executors.limits import JobLimits
from mapmill.runner.loop import RunContext
from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged
from mapmill.spec.events import Event, Failed
from mapmill.spec.failure import Failure
from mapmill.spec.tasks import TaskSpec
from mapmill.storage.base import read_listing

POLL_S = 0.1


class RemoteExecutor:
    remote = True
    notes: tuple[str, ...] = ()

    def __init__(
        self, broker: TaskBroker, workers: int | None, limits: JobLimits | None = None
    ) -> None:
        self.broker, self._planned_workers, self._limits = broker, workers, limits
        self._listings: dict[Blob, dict[str, Blob]] = {}

    @property
    def workers(self) -> int:
        joined = sum(list(self.broker.slots_by_worker.values()))
        return self._planned_workers or max(joined, FEWEST_PLANNED_WORKERS)

    def prepare(self, run_context: RunContext) -> None:
        self._store = run_context.store

    def has_room(self) -> bool:
        return self.broker.has_room()

    def start(self, task: TaskSpec) -> str:
        manifests = task.manifests()
        try:
            self._listings = {
                each: self._listings.get(each) or self._listing(each) for each in manifests
            }
        except Damaged as error:
            self.broker.events.put(
                Failed(task.attempt, Failure(str(error), damaged=error.location))
            )
            return ""
        own = {blob.location: blob for blob in (*task.blobs(), *manifests)}
        readable = [own, *self._listings.values()]
        return self.broker.offer(AttemptLease(task, readable, self._store, self._limits))

    def _listing(self, manifest: Blob) -> dict[str, Blob]:
        return {blob.location: blob for blob in read_listing(self._store, manifest)}

    def cancel(self, attempt: str) -> None:
        self.broker.revoke(attempt)

    def wait(self, waiting_tasks: int) -> list[Event]:
        self.broker.waiting_tasks, events = waiting_tasks, []
        with suppress(queue.Empty):
            events.append(self.broker.events.get(timeout=POLL_S))
            events += (self.broker.events.get_nowait() for _ in range(self.broker.events.qsize()))
        return [event for event in events if event]

    def stop(self) -> None:
        self.broker.revoke_all()
