"""Embedding short texts with a real model. `python -m benchmarks.on_ray` adds Ray Data."""

import os
import subprocess
import sys
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from math import dist
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.engines import EMBED_POOL, EMBED_RAY, MAPMILL, ROOT
from benchmarks.model import Case, Contender, Figure, Group, time_ratio

NAME, FILES = "Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", "tokenizer.json"]
FOLDER = ROOT / "benchmarks" / "data" / "all-MiniLM-L6-v2"
# The distance between two unit vectors. Padding differs with the batch, and so does rounding.
TOLERANCE = 1e-4


def download_model() -> None:
    """In a process of its own, so that the harness does not load its libraries."""
    if not all((FOLDER / name).exists() for name in FILES):
        call = f"snapshot_download({NAME!r}, allow_patterns={FILES}, local_dir={str(FOLDER)!r})"
        code = f"import huggingface_hub as hub; hub.{call}"
        subprocess.run([sys.executable, "-c", code], check=True)


def rows(output: Path) -> Iterator[bytes]:
    import pyarrow.parquet as pq

    for path in sorted(output.glob("part-*")):
        for batch in pq.read_table(path).to_batches(1000):
            for row in batch.to_pylist():
                yield b"%d\t%b" % (row["id"], array("f", row["vector"]).tobytes())


class Vectors:
    """A vector for each ID, equal to another set up to rounding."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        fields = (line.split(b"\t", 1) for line in lines)
        self._rows = sorted((int(key), array("f", vector)) for key, vector in fields)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vectors) or len(self._rows) != len(other._rows):
            return False
        return all(
            ours[0] == theirs[0] and dist(ours[1], theirs[1]) < TOLERANCE
            for ours, theirs in zip(self._rows, other._rows, strict=True)
        )

    def __repr__(self) -> str:
        return f"Vectors(count={len(self._rows)}, first={self._rows[0][1][:3]})"


TEXTS = Dataset("short-texts")
contender = partial(Contender, job="embed", dataset=TEXTS, once=True, read=rows)
CONTENDERS = [
    contender("mapmill", MAPMILL, options=["--output-format", "parquet"]),
    contender("pool", EMBED_POOL),
]
if "RAY_ADDRESS" in os.environ:
    CONTENDERS.append(contender("ray-data", EMBED_RAY))
GROUP = Group(
    "slow-model",
    [Case("embed", CONTENDERS, answer=Vectors, download=download_model)],
    [
        Figure("embed: mapmill / pool", time_ratio("embed", "mapmill", "pool"), at_most=1.1),
        Figure("embed: ray-data / mapmill", time_ratio("embed", "ray-data", "mapmill"), at_least=1),
    ],
)
