"""Hide the latency of many small reads."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
# Each holds up to a request's worth of bytes.
_AT_ONCE = 3


def chain_ahead(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    """The streams end to end. The first items of the next few are fetched meanwhile."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        begun = ((pool.submit(list, islice(stream, 1)), stream) for stream in streams)
        window = deque(islice(begun, _AT_ONCE))
        while window:
            first, rest = window.popleft()
            yield from first.result()
            window.extend(islice(begun, 1))
            yield from rest
