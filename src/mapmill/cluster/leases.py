"""How much a server takes from the workers of one job, which run that job's own code.

What a remote attempt may read, write and report. All that a worker sends is checked here.
"""

import os
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite

from msgspec.structs import replace

from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.events import BlockWritten, Event, Failed, Finished, Lost
from mapmill.spec.failure import Failure, printable, shorten
from mapmill.spec.formats import JOB_INPUT, MAX_REDUCERS
from mapmill.spec.job import JobSpec
from mapmill.spec.manifest import subfolder_problem
from mapmill.spec.protocol import CompleteRequest, ReadRequest, UrlRequest, WriteRequest
from mapmill.spec.tasks import Block, Describe, Rechunk, TaskResult, TaskSpec, WrittenFile
from mapmill.spec.units import MB, format_size
from mapmill.storage.local import begin_sync, os_errors
from mapmill.storage.routing import RoutingStore

MAX_COUNTERS, _MAX_FILES, _MAX_STEPS = 10_000, 20_000, 1_000
_NAME_CHARACTERS = 1_000
_LARGEST = 2**53
_FILE_NAME = re.compile(r"[a-z]{1,20}-[0-9]{1,9}")


def is_sound(block: Block) -> bool:
    return 0 <= block.number < _LARGEST and 0 <= block.share <= 2


def _flaws_of_job(job: JobSpec) -> Iterator[str | bool]:
    known, steps = {JOB_INPUT}, job.steps()
    yield not 0 < len(steps) <= _MAX_STEPS and f"a job may have {_MAX_STEPS:,} steps"
    yield any(len(step.name) > _NAME_CHARACTERS for step in steps) and "a step's name is too long"
    for step in steps:
        unknown = not known.issuperset((*step.inputs, *step.sides)) or JOB_INPUT in step.sides
        yield (unknown or not 0 < (step.reducers or 1) <= MAX_REDUCERS) and "a step is not sound"
        known.add(step.name)
    yield not all(item.steps for item in job.loops()) and "a loop is empty"


class JobLimits:
    urls = 1_000_000

    def __init__(self, work_bytes: int) -> None:
        self._work_bytes, self._live_bytes, self._lock = work_bytes, 0, threading.Lock()
        # The sizes of the parts that may be written: by folder, file and number.
        self._parts: dict[str, dict[str, dict[int, int]]] = {}

    def of_part(self, location: str, number: int, size: int) -> str | None:
        """Why it may not be written. Otherwise it counts from now on."""
        folder, _, name = location.rpartition("/")
        with self._lock:
            parts = (files := self._parts.setdefault(folder, {})).setdefault(name, {})
            more_bytes = max(size - parts.get(number, 0), 0)
            if len(files) > _MAX_FILES:
                return f"on this server a task may write {_MAX_FILES:,} files"
            if self._live_bytes + more_bytes > self._work_bytes:
                return f"on this server a job may write {format_size(self._work_bytes)}"
            parts[number] = parts.get(number, 0) + more_bytes
            self._live_bytes += more_bytes
        return None

    def free(self, locations: Iterable[str]) -> None:
        with self._lock:
            for folder, _, name in (location.rpartition("/") for location in locations):
                files = self._parts.get(folder, {})
                for each in [name] if name else list(files):
                    self._live_bytes -= sum(files.pop(each, {}).values())

    def of(self, result: TaskResult) -> str | None:
        """Why the result is not taken."""
        flaw = next(filter(None, self._flaws(result)), None)
        return f"the server refuses what a task reported: {flaw}" if flaw else None

    def _flaws(self, result: TaskResult) -> Iterator[str | bool]:
        counters = result.counters
        yield len(counters) > MAX_COUNTERS and f"a job may have {MAX_COUNTERS:,} counters"
        yield any(len(name) > _NAME_CHARACTERS for name in counters) and (
            f"a counter's name may have {_NAME_CHARACTERS:,} characters"
        )
        yield not all(abs(n) < 1e100 and isfinite(n) for n in counters.values()) and (
            "a counter is too large"
        )
        counts = [result.records, result.rejected.count if result.rejected else 0]
        counts += [result.empty_rows, result.page_bytes, result.escaped_cells]
        counts += (number for file in result.files for number in (file.pairs, file.size))
        yield not all(0 <= count < _LARGEST for count in counts) and "a count is out of range"
        yield any(len(file.subfolder) > _NAME_CHARACTERS for file in result.files) and (
            f"an output folder may have {_NAME_CHARACTERS:,} characters"
        )
        texts = len(result.layout) + len(result.modules) * MB + len(str(result.key_kinds)) * 1000
        yield (texts > MB or len(str(result.rejected)) > MB) and "it is too large"
        if result.job:
            yield from _flaws_of_job(result.job)


class Forbidden(Exception):
    pass


@dataclass(eq=False)
class AttemptLease:
    """One attempt's rights. They end when it does."""

    task: TaskSpec
    # By location. Tables that come from a manifest are shared by all tasks of the stage.
    readable: Sequence[Mapping[str, Blob]]
    store: RoutingStore
    # A server has them, since its workers run other people's code.
    limits: JobLimits | None = None
    ticket: str = field(default_factory=secrets.token_urlsafe)
    revoked: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)
    # What the URLs given out for local files stand for: a blob to read, or a place to write.
    targets: list[Blob | WriteRequest] = field(default_factory=list)
    # How far each file has been begun.
    _ends: dict[str, int] = field(default_factory=dict)
    _complete: set[str] = field(default_factory=set)

    def revoke(self) -> None:
        with self.lock:
            self.revoked = True

    def _blob(self, location: str) -> Blob | None:
        return next((table[location] for table in self.readable if location in table), None)

    def may_wait(self, ask: UrlRequest) -> bool:
        """Whether answering involves S3 or a flush of the disk."""
        locations = ask.locations if isinstance(ask, ReadRequest) else [ask.location]
        flushes = isinstance(ask, CompleteRequest) and ask.durable
        return flushes or self.lock.locked() or any(map(is_s3, locations))

    def answer(self, ask: UrlRequest) -> list[str]:
        with self.lock:
            if self.revoked:
                raise Forbidden("this attempt is over")
            if isinstance(ask, ReadRequest):
                return list(map(self._read_url, ask.locations))
            folder, _, name = ask.location.rpartition("/")
            if folder != self.task.folder or not _FILE_NAME.fullmatch(name):
                raise Forbidden("this task may not write that")
            if isinstance(ask, WriteRequest):
                return [self._write_url(ask)]
            self._finish(ask)
            return []

    def _own_url(self, target: Blob | WriteRequest) -> str:
        if self.limits and len(self.targets) >= self.limits.urls:
            raise Forbidden(f"a task may ask for {self.limits.urls:,} URLs")
        self.targets.append(target)
        return f"/v1/data/{self.ticket}/{len(self.targets) - 1}"

    def _read_url(self, location: str) -> str:
        if (blob := self._blob(location)) is None:
            raise Forbidden("this task may not read that")
        return self.store.s3.read_urls([location])[0] if is_s3(location) else self._own_url(blob)

    def _write_url(self, ask: WriteRequest) -> str:
        self.require_open(ask.location)
        self._ends[ask.location] = ask.offset + ask.size
        if self.limits and (excess := self.limits.of_part(ask.location, ask.part, ask.size)):
            raise Forbidden(excess)
        if is_s3(ask.location):
            # Always a part: a URL for a whole object could overwrite it until it expires.
            return self.store.s3.write_url(ask.location, ask.part, ask.offset, ask.size, False)
        return self._own_url(ask)

    def require_open(self, location: str) -> None:
        if self.revoked or location in self._complete:
            raise Forbidden("that file can no longer be written")

    def _finish(self, ask: CompleteRequest) -> None:
        if ask.location not in self._ends:
            raise Forbidden("that file was never begun")
        if is_s3(ask.location):
            self.store.s3.complete(ask.location, ask.tags, ask.durable)
        elif ask.durable:
            with os_errors("write", ask.location):
                begin_sync(ask.location)
        self._complete.add(ask.location)

    def _wrote(self, file: WrittenFile) -> bool:
        location = file.blob(self.task.folder).location
        if location not in self._complete or subfolder_problem(file.subfolder):
            return False
        # A block may have been mapped and freed by now.
        return (
            is_s3(location)
            or not os.path.exists(location)
            or os.path.getsize(location) == file.size
        )

    def _holds(self, blob: Blob | None) -> bool:
        return bool(
            blob and blob.location in self._complete and blob.size == self._ends[blob.location]
        )

    def _fits(self, result: TaskResult) -> bool:
        work = self.task.work
        return (
            all(map(self._wrote, result.written()))
            and len({file.subfolder for file in result.files}) == len(result.files)
            and all(map(is_sound, result.blocks))
            and isinstance(work, Describe) == (result.job is not None)
            and isinstance(work, Rechunk) == bool(result.blocks)
        )

    def vetted(self, event: Event) -> Event:
        match event:
            case Failed(attempt, failure):
                known = failure.damaged and (self._blob(failure.damaged) is not None)
                capsule = failure.capsule if self._holds(failure.capsule) else None
                damaged = failure.damaged if known else ""
                return Failed(attempt, replace(failure.shown(), damaged=damaged, capsule=capsule))
            case Lost(how=how, place=place):
                return replace(event, how=printable(shorten(how)), place=place and place.shown())
            case Finished(attempt, result) if self.limits and (excess := self.limits.of(result)):
                return Failed(attempt, Failure(excess, final=True))
            case Finished(result=result) if not self._fits(result):
                pass
            case BlockWritten(block=block) if not (self._wrote(block.file) and is_sound(block)):
                pass
            case _:
                return event
        return Failed(
            event.attempt, Failure("a worker reported something that its task did not write")
        )
