"""`--incremental`: an executor that answers from the cache what it can, and passes on the rest."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from mapmill.runner.cache import MapOutputCache
from mapmill.runner.fingerprint import changed_modules, digest, mark_of
from mapmill.runner.loop import Executor, RunContext
from mapmill.spec.blob import Blob
from mapmill.spec.errors import StorageError
from mapmill.spec.events import Event, Finished
from mapmill.spec.figures import TaskMetrics
from mapmill.spec.journal import Accepted
from mapmill.spec.tasks import Read, TaskResult, TaskSpec
from mapmill.spec.units import format_size
from mapmill.storage.base import read_listing
from mapmill.storage.snapshot import Snapshot


class IncrementalExecutor:
    remote = False

    def __init__(
        self,
        inner: Executor,
        cache: MapOutputCache,
        limit_bytes: int,
        setting: Mapping[str, str],
        code: Snapshot,
    ) -> None:
        """`setting` is the fingerprint of everything but the inputs."""
        self._inner, self._cache, self._limit_bytes = inner, cache, limit_bytes
        self._setting, self.notes = digest(sorted(setting.items())), inner.notes
        self._code = code
        self._answers: list[Event] = []
        self._begun: dict[str, tuple[TaskSpec, str | None]] = {}
        # If a task comes up again, what the cache gave for it was damaged.
        self._asked: set[str] = set()
        self._checksums: dict[tuple[str, str], int | None] = {}
        self._sides: dict[Blob, list[int | None]] = {}
        self._modules: set[tuple[str, str]] = set()
        self.reused: set[str] = set()

    @property
    def workers(self) -> int:
        return self._inner.workers

    def prepare(self, run_context: RunContext) -> None:
        self._inner.prepare(run_context)
        self._cache.open()
        self._store, self._room_bytes = run_context.store, self._limit_bytes
        self._marks = {file.blob: mark_of(file) for file in run_context.files if file.is_traceable}
        for entry in run_context.journal.all(Accepted):
            self._note(entry.attempt, entry.result)

    def _note(self, attempt: str, result: TaskResult) -> None:
        self._checksums |= {(attempt, file.name): file.checksum for file in result.files}

    def _side(self, manifest: Blob) -> list[int | None]:
        """A side step counts by its content."""
        if manifest not in self._sides:
            names = (blob.location.split("/")[-2:] for blob in read_listing(self._store, manifest))
            self._sides[manifest] = [self._checksums.get((folder, name)) for folder, name in names]
        return self._sides[manifest]

    def _key(self, task: TaskSpec) -> str | None:
        work, route = task.work, task.route
        if (
            not isinstance(work, Read)
            or not work.splits
            or not self._marks.keys() >= set(task.blobs())
        ):
            return None
        with suppress(StorageError):
            sides = {name: self._side(manifest) for name, manifest in route.sides.items()}
            if all(None not in checksums for checksums in sides.values()):
                marks = [self._marks[blob] for blob in task.blobs()]
                return digest((self._setting, work, marks, replace(route, sides={}), sides))
        return None

    def _is_current(self, result: TaskResult) -> bool:
        unchecked = result.modules.items() - self._modules
        if changed_modules(unchecked, self._code):
            return False
        self._modules |= unchecked
        return True

    def has_room(self) -> bool:
        return self._inner.has_room()

    def start(self, task: TaskSpec) -> str:
        key = self._key(task)
        found = self._cache.look_up(key) if key and key not in self._asked else None
        self._asked.add(key or "")
        if key and found and self._is_current(found) and self._cache.take(key, found, task.folder):
            idle = dataclasses.replace(
                found.figures or TaskMetrics(), user_s=0, engine_s=0, waiting_s=0
            )
            self._answers.append(Finished(task.attempt, replace(found, figures=idle)))
            self._note(task.attempt, found)
            self._room_bytes -= sum(file.size for file in found.files)
            self.reused.add(key)
            return "the cache"
        self.reused.discard(key)
        self._begun[task.attempt] = task, key
        return self._inner.start(task)

    def cancel(self, attempt: str) -> None:
        self._inner.cancel(attempt)

    def wait(self, waiting_tasks: int) -> list[Event]:
        answers, self._answers = self._answers, []
        events = answers or self._inner.wait(waiting_tasks)
        for event in events:
            if isinstance(event, Finished) and event.attempt in self._begun:
                self._note(event.attempt, event.result)
                self._remember(*self._begun.pop(event.attempt), event.result)
        return events

    def _remember(self, task: TaskSpec, key: str | None, result: TaskResult) -> None:
        if key is None:
            return
        self._room_bytes -= sum(file.size for file in result.files)
        try:
            if self._room_bytes < 0:
                raise StorageError(
                    f"it has room for {format_size(self._limit_bytes)} (--cache-size)"
                )
            self._cache.put(key, result, task.folder)
        except StorageError as error:
            self.notes = (
                *self._inner.notes,
                f"not all map output could be kept in the cache: {error}",
            )

    def stop(self) -> None:
        self._inner.stop()
        if self._asked:
            self._asked = set()
            with suppress(StorageError):
                self._cache.trim(self._limit_bytes)
