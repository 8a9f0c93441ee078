"""The monitor: one thread in each worker process that calls functions while a task runs.

    with monitor.calling(function):
        ...

Only a worker process starts the thread, so `mr.test` and `mr check` have no ticks. User code should
not notice it: `threading` does not list it, and it takes no signal and runs no finalizer.
"""

import _thread
import gc
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

TICK_S, _LONGEST_TICK_S = 0.02, 0.5
# Ticks that take more than this share of a core come less often.
_CPU_SHARE = 0.01
_FORK_FILTER = ("ignore", re.compile("This process .* multi-threaded"), DeprecationWarning, None, 0)


class Monitor:
    """Calls functions on each tick, which is late while a C call holds the interpreter's lock."""

    def __init__(self) -> None:
        self._functions: list[Callable[[], object]] = []
        self._wanted = threading.Event()
        # Held during a tick, and during a fork, so that no child inherits half a tick.
        self._lock = threading.RLock()
        self._filtered: list[list[Any]] = []

    def start(self) -> None:
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=lambda: self._lock.release(),
            after_in_child=self._in_child,
        )
        # The thread inherits the mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._run, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @contextmanager
    def calling(self, function: Callable[[], object]) -> Iterator[None]:
        """Call a quick function on each tick, and never once the block has ended."""
        with self._lock:
            self._functions.append(function)
            self._wanted.set()
        try:
            yield
        finally:
            with self._lock:
                self._functions.remove(function)

    def _run(self) -> None:
        pause_s, sleep, cpu_s = TICK_S, time.sleep, time.thread_time  # A job may patch `time`.
        while self._wanted.wait():
            sleep(pause_s)
            began_s = cpu_s()
            with self._lock:
                self._tick()
            pause_s = min(max((cpu_s() - began_s) / _CPU_SHARE, TICK_S), _LONGEST_TICK_S)

    def _tick(self) -> None:
        # A collection here would run the finalizers of the user's objects on the wrong thread.
        collects = gc.isenabled()
        gc.disable()
        self._restore_fork_warning()
        if not self._functions:
            self._wanted.clear()
        for function in self._functions:
            # They read what other threads are changing, and only for display.
            with suppress(Exception):
                function()
        if collects:
            gc.enable()

    def _before_fork(self) -> None:
        """Python 3.12 warns of a fork beside any thread, but this one is between ticks."""
        self._lock.acquire()
        self._restore_fork_warning()
        if sys.version_info >= (3, 12) and threading.active_count() == 1:
            # Python 3.13 warns after the last fork hook, so the next tick removes the filter.
            filters: Any = warnings.filters
            filters.insert(0, _FORK_FILTER)
            self._filtered.append(filters)

    def _restore_fork_warning(self) -> None:
        while self._filtered:
            with suppress(ValueError):
                self._filtered.pop().remove(_FORK_FILTER)

    def _in_child(self) -> None:
        self._lock = threading.RLock()
        self._restore_fork_warning()


monitor = Monitor()
