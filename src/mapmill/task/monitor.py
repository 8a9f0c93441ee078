"""The monitor: one thread in each worker process that calls functions while a task runs.

    with monitor.calling(function):
        ...

Only a worker process starts the thread, so `mr.test` and `mr check` have no ticks. User code should
not notice it: `threading` does not list it, and it takes no signal and runs no finalizer.
"""

import _thread
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter, sleep, thread_time

TICK_S, _LONGEST_TICK_S = 0.04, 0.5
# Ticks that take more than this share of a core come less often.
_CPU_SHARE = 0.01


class Monitor:
    """Calls functions on each tick, which is late while a C call holds the interpreter's lock."""

    def __init__(self) -> None:
        self._functions: list[Callable[[], object]] = []
        # The time that the current tick stands for.
        self.elapsed_s = self._ticked_s = 0.0
        self._wanted = threading.Event()
        # Held during a tick, and during a fork, so that no child inherits half a tick.
        self._lock = threading.RLock()

    def start(self) -> None:
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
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
            began_s = thread_time()
            with self._lock:
                self._tick()
            sleep(min(max((thread_time() - began_s) / _CPU_SHARE, TICK_S), _LONGEST_TICK_S))

    def _tick(self) -> None:
        # A collection here would run the finalizers of the user's objects on the wrong thread.
        collects = gc.isenabled()
        gc.disable()
        now_s = perf_counter()
        self.elapsed_s, self._ticked_s = now_s - self._ticked_s, now_s
        if not self._functions:
            self._wanted.clear()
        for function in self._functions:
            # They read what other threads are changing, and only for display.
            with suppress(Exception):
                function()
        if collects:
            gc.enable()

    def _in_child(self) -> None:
        self._lock = threading.RLock()


monitor = Monitor()
