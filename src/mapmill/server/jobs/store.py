"""A running job's ground: its journal and history in the database, its work files in the vault.

Results stay where their attempts wrote them. Publishing is the one transaction that lists them.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from sqlalchemy import Connection, delete, func, insert, select, update

from mapmill.cluster.leases import MAX_COUNTERS, JobLimits
from mapmill.driver.commit.base import Output
from mapmill.driver.history import RunHistory
from mapmill.driver.journal import Journal
from mapmill.driver.work_files import sync_all
from mapmill.server.accounts import hold_user, require_room
from mapmill.server.db.database import AWAY, Database, reason_of
from mapmill.server.db.schema import attempts, jobs, journals, orders, results
from mapmill.server.errors import ApiError
from mapmill.server.files.store import job_folder
from mapmill.server.jobs.queries import as_text, conclude, stop_attempts
from mapmill.server.jobs.submission import ResultFormat, Submission
from mapmill.server.settings import Quota
from mapmill.spec import wire
from mapmill.spec.api import UNFINISHED
from mapmill.spec.blob import Blob
from mapmill.spec.errors import JobFailed
from mapmill.spec.failure import Failure, printable, shorten
from mapmill.spec.manifest import REJECTED_NAME
from mapmill.spec.summary import Fault, Progress, StageRecord, Summary

T = TypeVar("T")
_SAVE_EVERY_S = 0.5
_KEPT_STAGES, _MAX_ATTEMPTS = 100, 1_000_000
_log = logging.getLogger(__name__)


class JobCancelled(Exception):
    """The job was cancelled."""


class SqlJobStore:
    joins_parts = True

    def __init__(self, database: Database, root: str, quota: Quota, id: str, owner: str) -> None:
        self._database, self._root, self._quota, self.id, self.owner = (
            database,
            root,
            quota,
            id,
            owner,
        )
        self.work_folder = f"{root}/{job_folder(owner, id)}"
        self.cancelled = threading.Event()
        # Why the job makes no progress, if its executor knows.
        self.pending_reason = ""
        self._saved_s, self._saved = 0.0, dict[str, Any]()
        self._this = jobs.c.id == id
        self.history, self._earlier = RunHistory(), 0
        self.started_s: float | None = None

    def _write(self, work: Callable[[Connection], T]) -> T:
        """Waits out an outage. A commit may go unseen, so `work` must bear repeating."""
        complained = False
        while True:
            try:
                with self._database.write() as connection:
                    return work(connection)
            except AWAY as error:
                if not complained:
                    _log.warning("waiting", extra={"job": self.id, "reason": reason_of(error)})
                complained = True
            time.sleep(0.5)

    def open(self) -> Submission:
        return self._write(self._open).at(self._root)

    def _open(self, connection: Connection) -> Submission:
        job = connection.execute(select(jobs).where(self._this)).first()
        if job is None or job.state not in UNFINISHED:
            raise JobCancelled
        self.limits = JobLimits(self._quota.stored_bytes)
        self.started_s = job.started_s
        self.history = RunHistory(wire.decode(job.stages, list[StageRecord]))
        stop_attempts(connection, self.id, "the server started again")
        self._places: dict[str, int] = {}
        self._earlier = (
            connection.scalar(select(func.count()).where(attempts.c.job == self.id)) or 0
        )
        segments = select(journals.c.data).where(journals.c.job == self.id)
        journal = connection.scalars(segments.order_by(journals.c.number)).all()
        self._journal, self._segments = b"".join(journal), len(journal)
        content = connection.scalar(select(orders.c.content).where(orders.c.job == self.id))
        return wire.decode(content or "", Submission)  # type: ignore[no-any-return]

    def read_journal(self) -> bytes:
        data, self._journal = self._journal, b""
        return data

    def forget_journal(self) -> None:
        self._write(lambda each: each.execute(delete(journals).where(journals.c.job == self.id)))
        self._segments = 0

    def append_journal(self, data: bytes, sync: bool) -> None:
        if data:
            self._save(data)
            self._segments += 1

    def freeing(self, locations: Sequence[str]) -> None:
        """A successor's files are freed only after a save, which a deposed server cannot make."""
        self.limits.free(locations)

    def rejected_path(self) -> str:
        return REJECTED_NAME

    def update(self, progress: Progress) -> None:
        if self.cancelled.is_set():
            raise JobCancelled
        if self._earlier + len(self.history.attempts) > _MAX_ATTEMPTS:
            raise JobFailed(Failure(f"on this server a job may have {_MAX_ATTEMPTS:,} attempts"))
        if time.monotonic() - self._saved_s >= _SAVE_EVERY_S:
            self._save()

    def close(self) -> None:
        pass

    def _standing(self) -> dict[str, Any]:
        history = self.history
        if history.attempts and self.started_s is None:
            self.started_s = time.time()
        stages = history.labelled_stages()
        doing = "starting" if self.started_s else "waiting for a worker"
        if stages:
            at = stages[-1].progress
            doing = f"{at.label}: {at.done_tasks:,} of {at.total_tasks:,} tasks"
        return {
            "state": "running" if self.started_s else "queued",
            "started_s": self.started_s,
            "activity": printable(
                shorten("; ".join(filter(None, [doing, self.pending_reason])), 1000)
            ),
            "steps": as_text(history.steps),
            "stages": as_text(stages[-_KEPT_STAGES:]),
        }

    def _attempt_rows(self) -> list[dict[str, Any]]:
        rows, history = [], self.history
        for name in sorted(history.changed, key=lambda each: history.attempts[each].started_s):
            record, log = history.attempts[name], history.logs.get(name)
            seq = self._places.setdefault(name, self._earlier + len(self._places))
            texts = {"worker": printable(record.worker), "message": printable(record.message)}
            log_bytes = log and log.encode(errors="backslashreplace")
            rows.append(asdict(record) | texts | {"job": self.id, "seq": seq, "log": log_bytes})
        return rows

    def _save(self, segment: bytes = b"") -> None:
        standing, rows = self._standing(), self._attempt_rows()

        def save(connection: Connection) -> None:
            self._store(connection, standing, rows)
            this = (journals.c.job == self.id, journals.c.number == self._segments)
            if segment and not connection.scalar(select(func.count()).where(*this)):
                values = {"job": self.id, "number": self._segments, "data": segment}
                connection.execute(insert(journals).values(values))

        if segment or rows or standing != self._saved:
            self._write(save)
        self._saved_s, self._saved = time.monotonic(), standing
        self.history.changed.clear()

    def _store(self, connection: Connection, standing: dict[str, Any], rows: list[Any]) -> None:
        unfinished = update(jobs).where(self._this, jobs.c.state.in_(UNFINISHED))
        if not connection.execute(unfinished.values(standing)).rowcount:
            raise JobCancelled
        if rows:
            places = attempts.c.seq.in_([row["seq"] for row in rows])
            connection.execute(delete(attempts).where(attempts.c.job == self.id, places))
            connection.execute(insert(attempts), rows)

    def publish(self, output: Output, journal: Journal) -> None:
        """`succeed` does the rest, together with the summary."""
        sync_all([*output.parts, *output.rejected])

    def _rows(self, named: Sequence[tuple[str, int, bool]], blobs: Sequence[Blob]) -> list[Any]:
        return [
            {"job": self.id, "seq": at, "name": name, "pairs": pairs, "rejected": rejected}
            | {"location": blob.location.removeprefix(f"{self._root}/"), "size": blob.size}
            for at, ((name, pairs, rejected), blob) in enumerate(zip(named, blobs, strict=True))
        ]

    def _has_ended_as(self, connection: Connection, state: str) -> bool:
        return bool(connection.scalar(select(jobs.c.state).where(self._this)) == state)

    def succeed(self, summary: Summary, output: Output) -> None:
        manifest = output.manifest
        if len(manifest.counters) > MAX_COUNTERS:
            raise JobFailed(Failure(f"on this server a job may have {MAX_COUNTERS:,} counters"))
        named = [(part.name, part.pairs, False) for part in manifest.parts]
        named += [(REJECTED_NAME, 0, True)] * len(output.rejected)
        rows = self._rows(named, [*output.parts, *output.rejected])
        size = sum(blob.size for blob in (*output.parts, *output.rejected))
        how = ResultFormat(manifest.mapmill, manifest.output_format, manifest.compression)
        values = {"summary": as_text(summary), "written_as": as_text(how), "result_bytes": size}

        def succeed(connection: Connection) -> None:
            if self._has_ended_as(connection, "succeeded"):
                return
            hold_user(connection, self.owner)
            self._store(connection, self._standing(), self._attempt_rows())
            require_room(connection, self.owner, size, self._quota, "the job's results")
            conclude(connection, self.id, self.owner, "succeeded", **values)
            if rows:
                connection.execute(insert(results), rows)

        try:
            self._write(succeed)
        except ApiError as error:
            raise JobFailed(Failure(str(error))) from None

    def fail(self, failure: Failure) -> None:
        capsule, error = failure.capsule, as_text(Fault.of(failure.shown()))

        def fail(connection: Connection) -> None:
            if self._has_ended_as(connection, "failed"):
                return
            self._store(connection, self._standing(), self._attempt_rows())
            size = capsule.size if capsule else 0
            conclude(connection, self.id, self.owner, "failed", error=error, result_bytes=size)
            if capsule:
                connection.execute(insert(results), self._rows([("capsule", 0, False)], [capsule]))

        self._write(fail)
