"""Runs single calls of a mapper away from the task's thread: on threads, or on an event loop.

A call changes nothing of its task's. It keeps what it yields and counts, and the task's thread
takes that over. A call that outlives a failed attempt still runs the user's code, and a thread
cannot be stopped, so its worker process is replaced.
"""

import contextvars
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cache
from inspect import isawaitable
from itertools import count
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mapmill.columns import values
from mapmill.job.context import CallCounts
from mapmill.job.model import MAX_CONCURRENCY, Function
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure
from mapmill.task import sampler
from mapmill.task.calls import is_skippable
from mapmill.task.collector import require_iterable
from mapmill.task.errors import ENGINE_ERRORS
from mapmill.task.forks import guard_forks

if TYPE_CHECKING:
    import asyncio

# Checks and copies one thing that a call has yielded. Returns the copy and its size in bytes.
Freeze = Callable[[Any], tuple[Any, int]]
# The calls that are under way in this process, and the work that they have given to its threads.
_running: set[object] = set()
_STOP_S, _POLL_S = 1.0, 0.01


def wait_for_calls() -> bool:
    """Give a failed attempt's calls a moment to end. Return whether they all have."""
    deadline_s = time.monotonic() + _STOP_S
    while _running and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    return not _running


@dataclass
class CallGroup:
    """What the calls of one mapper in one attempt share."""

    function: Function
    # A call that has yielded more than this many bytes moves them to a file in `scratch`.
    spill_bytes: int
    scratch: str
    # Whether a call that fails is made a second time.
    retries: bool
    # How many calls may fail without failing the attempt.
    allowed_failures: float
    ended: "SimpleQueue[Call]" = field(default_factory=SimpleQueue)
    failures: Iterator[int] = field(default_factory=count)
    # Calls with a higher number are not made, since the attempt has failed.
    last_number: int = sys.maxsize


class Call:
    """One call of a mapper, with what it has yielded, counted or raised."""

    def __init__(self, group: CallGroup, number: int, key: Any, value: Any, freeze: Freeze) -> None:
        self._group, self.number, self._arguments = group, number, (key, value)
        self._freeze = freeze
        self.context, self.counts = contextvars.copy_context(), CallCounts()
        self.error: BaseException | None = None
        self.was_retried = self.has_failed = self.fails_attempt = False
        self.size = self._held_bytes = 0
        self._held: list[Any] = []
        self._spill = ""

    def _tries(self) -> Iterator[tuple[Any, Any]]:
        """Yields the arguments for each try. The caller makes it, and sets `error` if it fails."""
        group, (key, value) = self._group, self._arguments
        self._arguments = None, None  # An ended call may wait long for its turn.
        _running.add(self)
        if self.number <= group.last_number:
            saved = None
            if group.retries:  # The call may change its record.
                with suppress(BadValue):
                    saved = [value if type(value) is pa.RecordBatch else values.snapshot(value)]
            self.counts.activate()
            yield key, value
            if saved and self._may_pass_again() and (thawed := _thawed(saved)):
                self.discard()
                self.error, self.counts, self.was_retried = None, CallCounts(), True
                self.counts.activate()
                yield key, thawed[0]
        self.has_failed = self.error is not None and not isinstance(self.error, _Abandoned)
        if (
            self.error is not None
            and self.has_failed
            and (not is_skippable(self.error) or next(group.failures) >= group.allowed_failures)
        ):
            self.fails_attempt, group.last_number = True, min(group.last_number, self.number)
        _running.discard(self)
        group.ended.put(self)

    def _may_pass_again(self) -> bool:
        is_final = isinstance(self.error, (BadValue, MemoryError, *ENGINE_ERRORS))
        return self.error is not None and not is_final and self.number <= self._group.last_number

    def run(self) -> None:
        for key, value in self._tries():
            try:
                for item in require_iterable(self._group.function(key, value)):
                    self._add(item)
            except BaseException as error:
                self.error = error

    async def run_async(self) -> None:
        for key, value in self._tries():
            try:
                await consume(self._group.function(key, value), self._add)
            except BaseException as error:
                self.error = error

    def _add(self, item: Any) -> None:
        if self.number > self._group.last_number:
            raise _Abandoned
        frozen, size = self._freeze(item)
        self._held.append(frozen)
        self.size += size
        self._held_bytes += size
        if self._held_bytes > self._group.spill_bytes:
            self._write_spill()

    def _write_spill(self) -> None:
        """The file is closed in between, since thousands of calls may each have one."""
        try:
            if not self._spill:
                descriptor, self._spill = tempfile.mkstemp(prefix="call-", dir=self._group.scratch)
                os.close(descriptor)
            with open(self._spill, "ab") as file:
                pickle.dump(self._held, file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise TaskError(Failure(f"cannot write to {self._group.scratch}: {error}")) from None
        self._held, self._held_bytes = [], 0

    def items(self) -> Iterator[Any]:
        """What it has yielded. They can be read once."""
        if self._spill:
            with open(self._spill, "rb") as file:
                while file.peek(1):
                    yield from pickle.load(file)
        yield from self._held
        self.discard()

    def discard(self) -> None:
        if self._spill:
            with suppress(FileNotFoundError):
                os.remove(self._spill)
        self._held, self._spill, self._held_bytes, self.size = [], "", 0, 0


class _Abandoned(BaseException):
    """Ends a generator whose attempt has failed."""


def _thawed(snapshots: list[Any]) -> list[Any]:
    """The values that were saved, or none if they cannot be restored."""
    try:
        return list(pickle.loads(values.dumps(snapshots)))
    except Exception:
        return []


async def consume(result: Any, add: Callable[[Any], object]) -> None:
    """Pass on what a coroutine returns, or what an async generator yields."""
    if isawaitable(result):
        result = await result
    if isinstance(result, AsyncGenerator):
        async with aclosing(result):
            async for item in result:
                add(item)
    elif hasattr(result, "__aiter__"):
        async for item in result:
            add(item)
    else:
        for item in require_iterable(result):
            add(item)


guard_forks(Call.run.__code__)
guard_forks(Call.run_async.__code__)


class ThreadSlots:
    """Runs calls on up to `count` threads, in the order in which they come.

    Not a `ThreadPoolExecutor`, since the interpreter's exit would wait for a call that hangs.
    """

    def __init__(self, count: int) -> None:
        self._count, self._threads = count, 0
        self._queue = SimpleQueue[Call | None]()

    def start(self, call: Call) -> None:
        self._queue.put(call)
        if self._threads < self._count:
            try:
                threading.Thread(target=self._serve, name="mapmill-call", daemon=True).start()
            except RuntimeError:
                message = (
                    f"a worker could start only {self._threads} of {self._count} threads: "
                    "lower concurrency, or write the mapper as async def"
                )
                raise TaskError(Failure(message)) from None
            self._threads += 1

    def _serve(self) -> None:
        while call := self._queue.get():
            call.context.run(call.run)
            del call

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)


@cache
def _event_loop() -> "asyncio.AbstractEventLoop":
    """The process's one loop for mappers. It never ends, since clients that users keep need it."""
    import asyncio
    from concurrent.futures import Future, ThreadPoolExecutor

    class CallThreads(ThreadPoolExecutor):
        """Work from `run_in_executor` is part of its call, and so is what it counts."""

        def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
            future = super().submit(contextvars.copy_context().run, *args, **kwargs)
            _running.add(future)
            future.add_done_callback(_running.discard)
            return future

    loop = asyncio.new_event_loop()
    sampler.event_loops.add(loop)
    # By default, `asyncio.to_thread` would allow only four calls more than there are cores.
    loop.set_default_executor(CallThreads(MAX_CONCURRENCY))

    def run() -> None:
        asyncio.set_event_loop(loop)
        while True:
            # A task of the user's may raise these through the loop. Whoever awaits it gets them.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="mapmill-loop", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_event_loop.cache_clear)


def on_loop(function: Callable[[], Awaitable[Any]]) -> Any:
    """Await the function on the event loop, and return or raise what it does."""
    import asyncio

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await function(), None
        except BaseException as error:
            return None, error

    future = asyncio.run_coroutine_threadsafe(outcome(), _event_loop())
    try:
        result, error = future.result()
    finally:
        future.cancel()
    if error is not None:
        raise error
    return result


class LoopSlots:
    """Runs up to `count` calls at once on the event loop, in the order in which they come."""

    def __init__(self, count: int) -> None:
        import asyncio

        self._loop, self._free = _event_loop(), asyncio.Semaphore(count)
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, call: Call) -> None:
        self._loop.call_soon_threadsafe(self._create_task, call)

    def _create_task(self, call: Call) -> None:
        task = self._loop.create_task(self._run(call), context=call.context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, call: Call) -> None:
        async with self._free:
            await call.run_async()

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        # A turn later, so that every task has begun. Python warns of one that never does.
        self._loop.call_soon_threadsafe(self._loop.call_soon, self._cancel)
