"""Embed texts with a process for each core, each with one thread and one copy of the model."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(OPENBLAS_NUM_THREADS="1")

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.jobs import embed as job
from benchmarks.peers.files import input_files
from mapmill.worker.resources import cores


def start() -> None:
    global model
    model = job.load(threads=1)


def embed(texts: list[str]) -> np.ndarray:
    return job.embed(*model, texts)


def main(name: str, folder: str, output: str) -> None:
    lines = (line for path in input_files(Path(folder)) for line in path.read_bytes().splitlines())
    rows = list(map(json.loads, lines))
    texts, size = [row["text"] for row in rows], job.BATCH_SIZE
    batches = (texts[at : at + size] for at in range(0, len(texts), size))
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), start) as pool:
        vectors = np.concatenate(list(pool.map(embed, batches)))
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    Path(output).mkdir()
    table = pa.table({"id": [row["id"] for row in rows], "vector": column})
    pq.write_table(table, Path(output, "part-00000.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
