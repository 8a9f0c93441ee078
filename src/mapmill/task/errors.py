"""Errors in user code: reports them with the record and only the user's frames, and saves the call.

A failure snapshot, which `mr debug` replays, is a series of pickles: the call, the side steps, and
then a key's values in lists.
"""

import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.spec.errors import BadValue, StorageError, TaskError, UsageError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.tasks import WrittenFile
from mapmill.spec.units import MB
from mapmill.storage.attempt_files import AttemptFiles

OUR_FILES = (f"{Path(__file__).parents[1]}/", "<mapmill", "<frozen importlib")
# Raised through user code, but not caused by it.
ENGINE_ERRORS = (TaskError, StorageError, KeyboardInterrupt)
MAX_VALUE_BYTES = 256 * MB
# Returns the key and record, or the key and its values in chunks, as they were before the call.
Recall = Callable[[], tuple[Any, Any]]


def _strip_our_frames(shown: traceback.TracebackException) -> None:
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(OUR_FILES)]
    for linked in (shown.__cause__, shown.__context__, *(shown.exceptions or ())):
        if linked:
            _strip_our_frames(linked)


def failure_of(error: BaseException, who: str, place: Place | None) -> Failure:
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
        error = error.__cause__
    shown = traceback.TracebackException.from_exception(error)
    _strip_our_frames(shown)
    if isinstance(error, UsageError) and place is None:
        return Failure(str(error), final=True, usage=True)
    if isinstance(error, BadValue):
        frames = ["Traceback (most recent call last):\n", *shown.stack.format()]
        return Failure(f"{who}: {error}", place, "".join(frames) if shown.stack else "", final=True)
    name, text = type(error).__name__, str(shown).partition("\n")[0]
    message = f"{who} raised {name}: {text}" if text else f"{who} raised {name}"
    worth_showing = shown.stack or isinstance(error, SyntaxError)
    final = isinstance(error, ModuleNotFoundError) and place is None
    return Failure(message, place, "".join(shown.format()) if worth_showing else "", final)


class UserErrors:
    """A context manager that turns an exception from user code into a `TaskError`."""

    def __init__(self, who: str, place: Callable[[], Place | None] = lambda: None) -> None:
        self._who, self._place = who, place

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, ENGINE_ERRORS):
            raise TaskError(failure_of(error, self._who, self._place())) from error


@dataclass(frozen=True)
class FailedCall:
    """The step and role of the function that failed, and a way to get its arguments back."""

    step: int
    role: str
    recall: Recall


def write_failure_snapshot(
    failed_call: FailedCall, sides: object, attempt_files: AttemptFiles
) -> WrittenFile:
    (key, given), file = failed_call.recall(), attempt_files.create("capsule")
    is_mapper = failed_call.role == "mapper"
    file.write(
        values.dumps((failed_call.step, failed_call.role, key, given if is_mapper else None))
    )
    file.write(values.dumps(sides))
    chunks: Iterable[Column] = () if is_mapper else given
    start = file.size
    for chunk in chunks:
        if file.size - start < MAX_VALUE_BYTES:
            file.write(values.dumps(values.decode(chunk)))
    return file.commit()


def _rest(file: BinaryIO) -> Iterator[Any]:
    while file.peek(1):  # type: ignore[attr-defined]
        yield pickle.load(file)


def read_failure_snapshot(file: BinaryIO) -> tuple[int, str, Any, Any, dict[str, Any]]:
    """The step's number, the role, the key, the record or the values, and the side steps."""
    (step, role, key, record), sides = pickle.load(file), pickle.load(file)
    given = record if role == "mapper" else list(chain.from_iterable(_rest(file)))
    return step, role, key, given, sides
