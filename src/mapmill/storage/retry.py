"""The retry loop: exponential backoff with jitter, so that many workers do not retry together.

It is apart from `http.py` so that a caller need not load an HTTP client.
"""

import math
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
# Not the shared generator: a job may have seeded that, and its numbers must not change.
_random = random.SystemRandom()


def backoff(
    first_pause_s: float,
    longest_pause_s: float,
    patience_s: float = math.inf,
    growth: float = 2,
    sleep: Callable[[float], object] = time.sleep,
) -> Iterator[None]:
    """Yield once for each try, and sleep between tries for 50 to 100% of a growing pause.

    It ends when the next try would begin more than `patience_s` after the first.
    """
    deadline_s, pause_s = time.monotonic() + patience_s, first_pause_s
    while True:
        yield
        jittered_s = _random.uniform(pause_s / 2, pause_s)
        if time.monotonic() + jittered_s > deadline_s:
            return
        sleep(jittered_s)
        pause_s = min(growth * pause_s, longest_pause_s)


def retry(
    call: Callable[[], T],
    errors: type[Exception] | tuple[type[Exception], ...],
    tries: Iterator[None],
) -> T:
    """Call again after any of `errors`, and raise the last one when the tries run out."""
    next(tries)
    while True:
        try:
            return call()
        except errors:
            if next(tries, "no more") == "no more":
                raise
