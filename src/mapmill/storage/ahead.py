"""Hide the latency of many small reads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from mapmill.spec.blob import Blob
from mapmill.spec.units import KB

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")
_SMALL_OBJECT_BYTES, _SMALL_AT_ONCE = 256 * KB, 16


def prefetch_chain(streams: Iterable[Iterator[T]], at_once: int) -> Iterator[T]:
    """The streams end to end. The first items of the next few are fetched meanwhile."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(at_once) as pool:
        begun = ((pool.submit(list, islice(stream, 1)), stream) for stream in streams)
        window = deque(islice(begun, at_once))
        while window:
            first, rest = window.popleft()
            yield from first.result()
            window.extend(islice(begun, 1))
            yield from rest


@cache
def _fetchers() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_SMALL_AT_ONCE)


class SmallObjectPrefetcher:
    """Whole objects that are read in a known order, fetched before their turn."""

    def __init__(self, fetch: Callable[[Blob], bytes]) -> None:
        self._fetch = fetch
        self._begun: dict[Blob, Future[bytes]] = {}
        self._lock = threading.Lock()

    def take(self, blobs: Sequence[Blob], at: int) -> bytes | None:
        """None if it was not fetched, for whatever reason: the caller's own read will tell."""
        with self._lock:
            found = self._begun.pop(blobs[at], None)
            for blob in blobs[at + 1 : at + 1 + _SMALL_AT_ONCE]:
                if 0 < blob.size <= _SMALL_OBJECT_BYTES and blob not in self._begun:
                    self._begun[blob] = _fetchers().submit(self._fetch, blob)
            for unread in list(self._begun)[: -2 * _SMALL_AT_ONCE]:
                del self._begun[unread]
        return found.result() if found and not found.exception() else None
