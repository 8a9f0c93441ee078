"""What user code keeps for a worker's life: the results of `@mr.once`, and the worker's number."""

import fcntl
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from mapmill.job.context import current
from mapmill.spec.errors import UsageError
from mapmill.spec.job import IN_WORKER

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
_UNMADE: Any = object()
# Guards the few statements that choose a `_Result`, its maker or the worker's number.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# Set inside `results_kept_across_loads`.
_across_loads: "dict[object, _Result] | None" = None
_index: int | None = None


class _Result:
    """One call's result. One caller makes it while others wait; if that fails, the next does."""

    def __init__(self) -> None:
        self.value = _UNMADE
        self._making = threading.RLock()
        # The asyncio task that is making it, and a future that callers on any loop can wait for.
        self._maker: tuple[object, Future[None]] | None = None

    def make(self, function: Callable[[], Any]) -> Any:
        with self._making:
            if self.value is _UNMADE:
                self.value = function()
        return self.value

    async def make_async(self, function: Callable[[], Any]) -> Any:
        import asyncio
        from concurrent.futures import Future

        while self.value is _UNMADE:
            ours: tuple[object, Future[None]] = asyncio.current_task(), Future()
            # So that a waiter which is cancelled cannot cancel it for the others.
            ours[1].set_running_or_notify_cancel()
            with _lock:
                task, ended = maker = self._maker = self._maker or ours
            if maker is ours:
                try:
                    if self.value is _UNMADE:
                        self.value = await function()
                finally:
                    self._maker = None
                    ended.set_result(None)
            elif task is ours[0]:
                raise RecursionError("an @mr.once function awaits itself")
            else:
                await asyncio.wrap_future(ended)
        return self.value


def raised_by_once(error: BaseException) -> bool:
    """Whether an `@mr.once` function raised this error, or the one that it was raised from."""
    import traceback

    makers = _Result.make.__code__, _Result.make_async.__code__
    tracebacks = (each.__traceback__ for each in (error, error.__cause__) if each is not None)
    return any(
        frame.f_code in makers for each in tracebacks for frame, _ in traceback.walk_tb(each)
    )


class _Results:
    """The results of one `@mr.once` function: one for the latest run, and one outside any.

    `mr.test` runs many jobs in one process, each with its own parameters and files. A run is known
    by its scratch folder.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._by_run: dict[str | None, _Result] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Results, (self._function,)

    def here(self) -> _Result:
        if _across_loads is not None:
            return _across_loads.setdefault(self._definition(), _Result())
        if (run := current().scratch) not in (by_run := self._by_run):
            with _lock:
                kept = {key: each for key, each in self._by_run.items() if key in (None, run)}
                self._by_run = by_run = {run: _Result(), **kept}
        return by_run[run]

    def _definition(self) -> object:
        """The same after the job is loaded again, if the function's code says all about it."""
        function = self._function
        if type(function) is not FunctionType or (
            function.__closure__ or function.__defaults__ or function.__kwdefaults__
        ):
            return self
        return function.__code__.co_filename, function.__code__


@contextmanager
def results_kept_across_loads() -> Iterator[None]:
    """Treat all runs inside as one worker's, though each loads the job again."""
    global _across_loads
    _across_loads = {}
    try:
        yield
    finally:
        _across_loads = None


def _check(function: Callable[[], Any]) -> None:
    name = getattr(function, "__name__", repr(function))
    if not callable(function):
        raise UsageError(f"@mr.once marks a function, not {function!r}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"@mr.once keeps what {name} returns: write return, not yield")
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function, follow_wrapped=False).bind()
    except TypeError:
        raise UsageError(
            f"@mr.once keeps one result, so {name} can take no arguments: "
            "define it outside any class, and read settings with mr.param"
        ) from None


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Mark a function whose result is made on first use, and kept for the worker's life.

    Callers on other threads wait for it. An exception is not kept. An `async def` is awaited.
    """
    _check(function)
    results = _Results(function)

    # Plain functions, so that they are pickled and found as the user's own would be.
    def get() -> Any:
        return results.here().make(function)

    async def get_async() -> Any:
        return await results.here().make_async(function)

    wrapper = get_async if inspect.iscoroutinefunction(function) else get
    return functools.update_wrapper(wrapper, function, updated=())  # type: ignore[return-value]


def _lock_lowest_free_number() -> int:
    """Lock a byte of a file that the machine's workers share. The lock ends with the process.

    Ray's workers, and those of two `mr worker` commands, have no common parent to number them.
    """
    import tempfile

    name = f"mapmill-workers-{os.getuid()}-{os.uname().nodename}"
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    descriptor = os.open(os.path.join(tempfile.gettempdir(), name), flags, 0o600)

    def take(number: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except (BlockingIOError, PermissionError):
            return False
        return True

    return next(filter(take, count()))


def worker_index() -> int:
    """This worker's number on its machine, from 0: the lowest that no live worker there has."""
    global _index
    if _index is None:
        with _lock:
            if _index is None:
                _index = _lock_lowest_free_number() if IN_WORKER in os.environ else 0
    return _index
