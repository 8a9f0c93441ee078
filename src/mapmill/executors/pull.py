"""The executor whose workers, on any machine, ask for tasks over HTTP."""

import queue
from contextlib import suppress

from mapmill.executors.desk import Desk
from mapmill.executors.grants import Grant
from mapmill.executors.limits import Limits
from mapmill.runner.loop import Engagement
from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged
from mapmill.spec.events import Event, Failed
from mapmill.spec.failure import Failure
from mapmill.spec.tasks import Task
from mapmill.storage.base import read_listing

POLL_S = 0.1
# More workers may join after the run has been planned.
FEWEST_PLANNED_WORKERS = 2


class PullExecutor:
    remote = True
    notes: tuple[str, ...] = ()

    def __init__(self, desk: Desk, workers: int | None, limits: Limits | None = None) -> None:
        self.desk, self._planned_workers, self._limits = desk, workers, limits
        self._listings: dict[Blob, dict[str, Blob]] = {}

    @property
    def workers(self) -> int:
        joined = sum(list(self.desk.slots_by_worker.values()))
        return self._planned_workers or max(joined, FEWEST_PLANNED_WORKERS)

    def prepare(self, engagement: Engagement) -> None:
        self._store = engagement.store

    def has_room(self) -> bool:
        return self.desk.has_room()

    def start(self, task: Task) -> str:
        manifests = task.manifests()
        try:
            self._listings = {
                each: self._listings.get(each) or self._listing(each) for each in manifests
            }
        except Damaged as error:
            self.desk.events.put(Failed(task.attempt, Failure(str(error), damaged=error.location)))
            return ""
        own = {blob.location: blob for blob in (*task.blobs(), *manifests)}
        readable = [own, *self._listings.values()]
        return self.desk.offer(Grant(task, readable, self._store, self._limits))

    def _listing(self, manifest: Blob) -> dict[str, Blob]:
        return {blob.location: blob for blob in read_listing(self._store, manifest)}

    def cancel(self, attempt: str) -> None:
        self.desk.revoke(attempt)

    def wait(self, waiting_tasks: int) -> list[Event]:
        self.desk.waiting_tasks, events = waiting_tasks, []
        with suppress(queue.Empty):
            events.append(self.desk.events.get(timeout=POLL_S))
            events += (self.desk.events.get_nowait() for _ in range(self.desk.events.qsize()))
        return [event for event in events if event]

    def stop(self) -> None:
        self.desk.revoke_all()
