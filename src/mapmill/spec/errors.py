"""The exceptions that one package raises and another catches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
    """An error that ends an attempt, with a failure that is ready to show."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure
        # The call of user code that failed, if `mr debug` can repeat it.
        self.failed_call: Any = None


class StorageError(Exception):
    """An error in reading or writing. The message names the location."""


class Damaged(StorageError):
    """A stored object that is missing, changed or corrupt. Its task, if any, can run again."""

    def __init__(self, location: str, problem: str) -> None:
        super().__init__(f"{location} {problem}")
        self.location = location


class BadValue(Exception):
    """A value from user code that Mapmill cannot take. The message says what to give instead."""


class NotGiven(BadValue):
    """A request from user code for a parameter or file that the run was not given."""


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an extra's libraries into advice to install that extra."""
    try:
        yield
    except ImportError:
        raise UsageError(
            f"{purpose} needs the extra '{extra}': pip install 'mapmill[{extra}]'"
        ) from None
