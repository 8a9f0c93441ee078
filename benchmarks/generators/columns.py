"""Draw columns of values and turn them into lines, a bounded chunk at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

CHUNK_ROWS = 1_000_000
ALPHANUMERIC = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def chunks(rows: int) -> Iterator[np.ndarray]:
    """Yield the row numbers from 0 up to `rows`, in pieces."""
    for start in range(0, rows, CHUNK_ROWS):
        yield np.arange(start, min(start + CHUNK_ROWS, rows))


def weighted(rng: Generator, weights: np.ndarray) -> Callable[[int], np.ndarray]:
    """Return a function that draws so many indices in proportion to their weights."""
    bounds = np.cumsum(weights)
    return lambda count: np.searchsorted(bounds, rng.random(count) * bounds[-1])


def skewed(rng: Generator, population: int) -> Callable[[int], np.ndarray]:
    """Draw ids on a power law, with the frequent ones scattered among the rest.

    Of some 400,000 ids the hottest gets about 1% of the draws, and most get a handful.
    """
    return weighted(rng, rng.permutation(np.arange(1, population + 1) ** -0.75))


def strings(characters: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Cut an array of ASCII codes into strings of the given lengths."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.StringArray.from_buffers(
        len(lengths), pa.py_buffer(offsets), pa.py_buffer(characters)
    )


def random_strings(rng: Generator, count: int, length: int) -> pa.Array:
    picks = rng.integers(len(ALPHANUMERIC), size=count * length, dtype=np.uint8)
    return strings(np.frombuffer(ALPHANUMERIC, np.uint8)[picks], np.full(count, length))


def padded(numbers: np.ndarray, width: int) -> pa.Array:
    return pc.ascii_lpad(pc.cast(numbers, pa.string()), width, "0")


def joined(*columns: str | np.ndarray | pa.Array) -> pa.Array:
    """Concatenate columns and constants, row by row."""
    texts = [part if isinstance(part, str) else pc.cast(part, pa.string()) for part in columns]
    return pc.binary_join_element_wise(*texts, "")


def as_bytes(*columns: str | np.ndarray | pa.Array) -> bytes:
    """Concatenate columns and constants, and then all the rows."""
    rows = joined(*columns)
    return rows.buffers()[2][: pc.sum(pc.binary_length(rows)).as_py()].to_pybytes()


def write(path: Path, blocks: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
