"""One job from the database to its end, on the same runner and pull executor as a coordinator."""

import hmac
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from msgspec import structs

from mapmill.executors.desk import Desk
from mapmill.executors.endpoint import Endpoint, token_digest
from mapmill.executors.pull import PullExecutor
from mapmill.runner.course import Course
from mapmill.runner.journal import Journal
from mapmill.runner.loop import Engagement
from mapmill.server.books import Books, Ended
from mapmill.server.database import Database
from mapmill.server.errors import Deposed
from mapmill.server.orders import Order
from mapmill.server.settings import Quota
from mapmill.server.vault import Vault
from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.events import Event
from mapmill.spec.failure import Failure
from mapmill.spec.pull import PYTHON, State, Welcome
from mapmill.spec.version import VERSION

# Each try has already waited two minutes for the storage.
_STORAGE_TRIES = 5
_log = logging.getLogger(__name__)


class Staffing(Protocol):
    """Brings workers to jobs' desks."""

    def planned_slots(self) -> int: ...

    def enrol(self, desk: Desk, owner: str, token: str, image: str | None) -> None: ...

    def tend(self, desk: Desk) -> str:
        """Called whenever the desk's demand may have changed. Says what keeps workers from it."""

    def takes_back(self, desk: Desk, slot: str, between_tasks: bool) -> bool: ...

    def dismiss(self, desk: Desk) -> None: ...


@dataclass(frozen=True)
class Workshop:
    """What all running jobs share."""

    database: Database
    vault: Vault
    quota: Quota
    endpoint: Endpoint
    staffing: Staffing

    def token_of(self, job: str) -> str:
        """The same after a restart, so that the job's workers can go on."""
        return hmac.digest(self.database.secret.encode(), f"job {job}".encode(), "sha256").hex()


class _Executor(PullExecutor):
    def __init__(self, shop: Workshop, books: Books, order: Order) -> None:
        desk = Desk(shop.endpoint.tickets, shop.staffing.takes_back)
        super().__init__(desk, None, books.limits)
        self._shop, self._books, self._order = shop, books, order

    @property
    def workers(self) -> int:
        return self._shop.staffing.planned_slots()

    def prepare(self, engagement: Engagement) -> None:
        super().prepare(engagement)
        shop, books, token = self._shop, self._books, self._shop.token_of(self._books.id)
        parcels, blobs = zip(*self._order.parcels, strict=True)
        self.desk.open(Welcome(books.id, engagement.spec, parcels, None), blobs, engagement.store)
        shop.endpoint.desks[token_digest(token)] = self.desk
        shop.staffing.enrol(self.desk, books.owner, token, self._order.image)

    def wait(self, waiting_tasks: int) -> list[Event]:
        self.desk.waiting_tasks = waiting_tasks
        self._books.hindrance = self._shop.staffing.tend(self.desk)
        return super().wait(waiting_tasks)

    def conclude(self, state: State) -> None:
        self._shop.staffing.dismiss(self.desk)
        self.desk.conclude(state, "")


def _run_once(shop: Workshop, books: Books) -> None:
    order, journal = books.open(), Journal(books)
    versions = {"Mapmill's version": VERSION, "Python's version": PYTHON}
    try:
        resumed = journal.resume(versions)
    except UsageError:
        # Another version's work files may not fit this one's, so the job starts again.
        books.forget_journal()
        resumed = False
    if not resumed:
        journal.begin(versions)
    executor = _Executor(shop, books, order)
    engagement = Engagement(
        order.spec(), {}, order.inputs, books.work_folder, "", shop.vault.store(), journal
    )
    course = Course(books, order.options(), executor, engagement)
    state: State = "failed"
    try:
        summary, output = course.complete(books.chronicle, books, time.time())
        seconds = round(time.time() - (books.started_s or time.time()), 3)
        books.succeed(replace(summary, output=None, seconds=seconds), output)
        state = "published"
    except StorageError:
        state = "released"
        raise
    finally:
        executor.conclude(state)


def _failure_of(shop: Workshop, books: Books) -> Failure | None:
    for tries_left in reversed(range(_STORAGE_TRIES)):
        try:
            _run_once(shop, books)
            break
        except JobFailed as error:
            return error.failure
        except UsageError as error:
            return Failure(str(error), usage=True)
        except StorageError as error:
            _log.warning("storage failed", extra={"job": books.id, "reason": str(error)})
            if not tries_left:
                return Failure(str(error))
            time.sleep(1)
        except (Ended, Deposed):
            raise
        except Exception:
            _log.exception("a job's runner failed", extra={"job": books.id})
            return Failure("the server itself failed while it ran this job: see its log")
    return None


def run_job(shop: Workshop, books: Books) -> str:
    """Return the state in which it has ended."""
    try:
        with suppress(Ended, Deposed):
            if (failure := _failure_of(shop, books)) is None:
                return "succeeded"
            message = failure.message.replace(f"{shop.vault.root}/", "")
            books.fail(structs.replace(failure, message=message))
            return "failed"
        return "cancelled"
    finally:
        shop.endpoint.desks.pop(token_digest(shop.token_of(books.id)), None)
