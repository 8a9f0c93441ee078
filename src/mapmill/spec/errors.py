"""The exceptions that cross package borders."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mapmill.spec.failure import Failure


class UsageError(ValueError):
    """A wrong call or a wrongly defined job. The message is one line."""


class JobFailed(Exception):
    """The job started and could not finish. Nothing was published."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.render()


class TaskError(Exception):
    """Ends an attempt with a failure that is already fit to show."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure
        # The call of user code that is to blame, if it can be made again.
        self.failed_call: Any = None


class StorageError(Exception):
    """Something could not be read or written. The message names the place."""


class Damaged(StorageError):
    """A stored object is missing, changed or corrupt. If a task made it, it can be remade."""

    def __init__(self, location: str, problem: str) -> None:
        super().__init__(f"{location} {problem}")
        self.location = location


class BadValue(Exception):
    """User code gave something that Mapmill cannot take. The message says what to give."""


class NotGiven(BadValue):
    """User code asked for something that the run was not given. No record is to blame."""


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of an extra's libraries."""
    try:
        yield
    except ImportError:
        raise UsageError(
            f"{purpose} needs the extra '{extra}': pip install 'mapmill[{extra}]'"
        ) from None
