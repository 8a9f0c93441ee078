"""Data sets of structured lines. Sizes are those at scale 1."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.random import Generator

from benchmarks.generators.columns import (
    as_bytes,
    chunks,
    padded,
    random_strings,
    scaled,
    skewed,
    write,
)

FIRST_SECOND = 1_700_000_000
WEEK_S = 7 * 24 * 3600


def random_lines(folder: Path, rng: Generator, scale: float) -> None:
    """4 M lines of 100 bytes."""

    def lines(rows: np.ndarray) -> bytes:
        return as_bytes(random_strings(rng, len(rows), 99), "\n")

    write(folder / "lines.txt", map(lines, chunks(scaled(4_000_000, scale))))


def numbered_lines(folder: Path, rng: Generator, scale: float) -> None:
    """1 GB of values: 10 M lines of 100 characters, the first ten of them a serial number."""

    def lines(rows: np.ndarray) -> bytes:
        return as_bytes(padded(rows, 10), random_strings(rng, len(rows), 90), "\n")

    write(folder / "lines.txt", map(lines, chunks(scaled(10_000_000, scale))))


def distinct_keys(folder: Path, rng: Generator, scale: float) -> None:
    """10 M different words of 16 characters, one a line, in no order."""

    def lines(rows: np.ndarray) -> bytes:
        return as_bytes(random_strings(rng, len(rows), 8), padded(rows, 8), "\n")

    write(folder / "keys.txt", map(lines, chunks(scaled(10_000_000, scale))))


def clicks(folder: Path, rng: Generator, scale: float) -> None:
    """4 M JSON lines from 300,000 users over a week, in no order."""
    users, pages = skewed(rng, scaled(300_000, scale)), skewed(rng, 50_000)

    def lines(rows: np.ndarray) -> bytes:
        count = len(rows)
        return as_bytes(
            *('{"user": "u', padded(users(count), 7)),
            *('", "ts": ', FIRST_SECOND + rng.integers(WEEK_S, size=count)),
            *(', "url": "/products/', pages(count)),
            *('", "status": ', rng.choice([200, 304, 404], count, p=[0.9, 0.08, 0.02])),
            *(', "bytes": ', rng.integers(200, 90_000, count)),
            "}\n",
        )

    write(folder / "clicks.jsonl", map(lines, chunks(scaled(4_000_000, scale))))


def shop(folder: Path, rng: Generator, scale: float) -> None:
    """0.5 M customers and 4.9 M orders, a few customers having very many."""
    customer_count = scaled(500_000, scale)
    ids, buyers = rng.permutation(customer_count), skewed(rng, customer_count)
    countries = pa.array(["BR", "DE", "FR", "GB", "IN", "JP", "NG", "US"])

    def customers(rows: np.ndarray) -> bytes:
        names = random_strings(rng, len(rows), 12)
        homes = countries.take(rng.integers(len(countries), size=len(rows)))
        return as_bytes("C,", ids[rows], ",", names, ",", homes, "\n")

    def orders(rows: np.ndarray) -> bytes:
        seconds = FIRST_SECOND + rng.integers(WEEK_S, size=len(rows))
        cents = rng.integers(100, 100_000, len(rows))
        return as_bytes("O,", buyers(len(rows)), ",", rows, ",", seconds, ",", cents, "\n")

    write(folder / "customers.txt", map(customers, chunks(customer_count)))
    write(folder / "orders.txt", map(orders, chunks(scaled(4_900_000, scale))))


def edges(folder: Path, rng: Generator, scale: float) -> None:
    """5 M links among 0.5 M pages, a few of them very popular.

    A ring through all pages gives each a link in and a link out, so every version of PageRank
    agrees on which pages have a rank.
    """
    page_count = scaled(500_000, scale)
    ring, extra = rng.permutation(page_count), 9 * page_count
    pages = np.concatenate([ring, rng.integers(page_count, size=extra)])
    targets = np.concatenate([np.roll(ring, 1), skewed(rng, page_count)(extra)])
    order = rng.permutation(len(pages))

    def lines(rows: np.ndarray) -> bytes:
        return as_bytes(pages[order[rows]], "\t", targets[order[rows]], "\n")

    write(folder / "edges.txt", map(lines, chunks(len(order))))
