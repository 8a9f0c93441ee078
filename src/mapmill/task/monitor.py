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
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter, sleep, thread_time
from typing import Any

TICK_S, _LONGEST_TICK_S = 0.04, 0.5
# Ticks that take more than this share of a core come less often.
_CPU_SHARE = 0.01
# A thread asks for the interpreter's lock only after the switch interval. With Python's own, a tick
# would mostly come at the task's next I/O, and not at the line that was running when it was due.
_USUAL_SWITCH_US, _PROMPT_SWITCH_US = 5000, 100
_FORK_FILTER = ("ignore", re.compile("This process .* multi-threaded"), DeprecationWarning, None, 0)


def _change_switch_interval(old_us: int, new_us: int) -> None:
    """An interval that the job has set stays."""
    if round(sys.getswitchinterval() * 1e6) == old_us:
        sys.setswitchinterval((new_us + 0.5) / 1e6)


class Monitor:
    """Calls functions on each tick, which is late while a C call holds the interpreter's lock."""

    def __init__(self) -> None:
        self._functions: list[Callable[[], object]] = []
        # The time that the current tick stands for.
        self.elapsed_s = self._ticked_s = 0.0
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
            if not self._wanted.is_set():
                self._ticked_s = perf_counter()
                self._wanted.set()
        try:
            yield
        finally:
            with self._lock:
                self._functions.remove(function)

    def _run(self) -> None:
        while self._wanted.wait():
            _change_switch_interval(_PROMPT_SWITCH_US, _USUAL_SWITCH_US)
            began_s = thread_time()
            with self._lock:
                self._tick()
            # Other threads would switch among themselves that often too.
            if _thread._count() == 1:
                _change_switch_interval(_USUAL_SWITCH_US, _PROMPT_SWITCH_US)
            sleep(min(max((thread_time() - began_s) / _CPU_SHARE, TICK_S), _LONGEST_TICK_S))

    def _tick(self) -> None:
        # A collection here would run the finalizers of the user's objects on the wrong thread.
        collects = gc.isenabled()
        gc.disable()
        now_s = perf_counter()
        self.elapsed_s, self._ticked_s = now_s - self._ticked_s, now_s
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
        _change_switch_interval(_PROMPT_SWITCH_US, _USUAL_SWITCH_US)


monitor = Monitor()
