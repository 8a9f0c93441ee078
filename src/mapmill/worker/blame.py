"""Turn what user code raises into a failure that shows the record and only the user's frames."""

import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from mapmill.spec.errors import BadValue, StorageError, TaskError, UsageError
from mapmill.spec.failure import Failure, Place

OUR_FILES = (f"{Path(__file__).parents[1]}/", "<mapmill", "<frozen importlib")
# Raised through user code, but not its doing.
NOT_THE_USERS = (TaskError, StorageError, KeyboardInterrupt)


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
    """A context in which any exception is the user's."""

    def __init__(self, who: str, place: Callable[[], Place | None] = lambda: None) -> None:
        self._who, self._place = who, place

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, NOT_THE_USERS):
            raise TaskError(failure_of(error, self._who, self._place())) from error
