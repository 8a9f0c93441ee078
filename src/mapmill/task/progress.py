"""Measures how much of an attempt's work is finished, at no cost for each record.

Each function that the attempt's records pass through has a `Meter`. The task's thread tells it of
whole batches. On each tick, the monitor's thread asks the running batch's iterator where it is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from mapmill.task.monitor import monitor
from mapmill.worker.status import SharedTaskStatus

# Until a function has finished a call, it is taken to need this share of the time of those that
# have, or of `_SHORTEST_TASK_S`. So a fast mapper does not fill the bar before a slow one starts.
REDUCER, MAPPER, COMBINER, ENGINE = 1.0, 0.25, 0.1, 0.0
_SHORTEST_TASK_S = 20
_PUBLISH_S = 0.1
# The share of what is left that stands for a step of unknown size, so that the attempt still moves.
_UNKNOWN_STEP = 1e-4


class Meter:
    """How many of its items one function has finished, and what share of the task that is."""

    def __init__(self, guess: float = ENGINE) -> None:
        self.guess = guess
        self.given = 0
        self.done: float = 0
        # It may still work on a batch after the call that gave it, and so adds to `done` itself.
        self.holds_items = False
        # How many more than `done` the running batch has finished.
        self.in_batch: Callable[[], float] | None = None
        self.seconds = 0.0
        # The items and the share at which it was last given a batch, and at that batch's end.
        self._line: tuple[float, float, float, float] = 0, 0, 0, 0

    def add(self, done: float) -> None:
        self.done += done

    def finished(self) -> float:
        done, in_batch = self.done, self.in_batch
        return done + (max(in_batch(), 0) if in_batch else 0)

    def share(self) -> float:
        first, start, last, end = self._line
        if last <= first:
            return end
        return start + (end - start) * min(max((self.finished() - first) / (last - first), 0), 1)

    def give(self, count: int, reached: float) -> None:
        """Add items, with whose end this share of the task is done."""
        share = self.share()
        self.given += count
        self._line = self.finished(), share, self.given, max(reached, share)


class TaskProgress:
    """Adds up an attempt's meters, each weighted by its time, into a fraction that only grows."""

    def __init__(self) -> None:
        # Each function's time in the last attempt that ran it, which is better than a guess.
        self._earlier_s: dict[str, float] = {}
        self._restart()

    @contextmanager
    def publishing(self, status: SharedTaskStatus) -> Iterator[None]:
        """Measure one attempt."""
        self._restart()
        with monitor.calling(lambda: self._tick(status)):
            yield
        self._earlier_s |= {name: each.seconds for name, each in self._meters.items() if each.given}

    def _restart(self) -> None:
        self._meters: dict[str, Meter] = {}
        # Between functions, the reader is active. It is ahead of them, and has no weight.
        self.active = self._reader = Meter()
        self._published: dict[Meter, tuple[float, float]] = {}
        self._ticked_s = self._published_s = perf_counter()
        self._has_stepped = False

    def meter(self, name: str, guess: float) -> Meter:
        return self._meters.setdefault(name, Meter(guess))

    def read_up_to(self, share: float) -> None:
        self._reader.give(0, min(share, 1))

    def give_read(self, meter: Meter, count: int) -> None:
        """Give a function what has just been read."""
        meter.give(count, self._reader.share())

    @contextmanager
    def timing(self, meter: Meter) -> Iterator[None]:
        """Count the time inside the block as this function's."""
        earlier, self.active = self.active, meter
        try:
            yield
        finally:
            self.active = earlier

    def step(self) -> None:
        """Note work that cannot be counted, such as a block of a merge."""
        self._has_stepped = True

    @contextmanager
    def running(self, meter: Meter, count: int, reached: float | None = None) -> Iterator[None]:
        """Run a function on more items. By default they reach as far as their maker has come."""
        maker = self.active
        meter.give(count, maker.share() if reached is None else reached)
        self.active = meter
        try:
            yield
        finally:
            self.active, meter.in_batch = maker, None
        if not meter.holds_items:
            meter.done = meter.given

    def _tick(self, status: SharedTaskStatus) -> None:
        """Called on the monitor's thread."""
        now_s = perf_counter()
        self.active.seconds += now_s - self._ticked_s
        self._ticked_s = now_s
        if now_s - self._published_s >= _PUBLISH_S:
            self._published_s = now_s
            self._publish(status)

    def _publish(self, status: SharedTaskStatus) -> None:
        """Shrink what is left of the fraction as much as the estimated time left has shrunk."""
        meters = dict(self._meters)
        before = {meter: self._published.get(meter, (0, 0)) for meter in meters.values()}
        now = {
            meter: (max(meter.share(), share), max(meter.finished(), finished))
            for meter, (share, finished) in before.items()
        }
        has_stepped, self._has_stepped = self._has_stepped, False
        if now == before and not has_stepped:
            return
        whole_s = {
            meter: (meter.seconds + 1e-3) / share for meter, (share, _) in now.items() if share
        }
        measured_s = max(sum(whole_s.values()), _SHORTEST_TASK_S)
        for name, meter in meters.items():
            guess_s = self._earlier_s.get(name, meter.guess * measured_s)
            whole_s.setdefault(meter, max(guess_s, meter.seconds))
        before_s, now_s = (
            sum(seconds * (1 - at[meter][0]) for meter, seconds in whole_s.items())
            for at in (before, now)
        )
        ratio = min(now_s / before_s if before_s else 1, 1 - _UNKNOWN_STEP)
        # Only the attempt's end makes it 1.
        status.set_fraction(1 - (1 - status.fraction()) * max(ratio, _UNKNOWN_STEP))
        self._published = now
