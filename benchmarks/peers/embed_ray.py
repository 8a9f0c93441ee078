"""Embed texts with Ray Data's `map_batches` and an actor for each CPU, at RAY_ADDRESS.

The actors hold every CPU, so this process reads and writes the files.
"""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import ray

from benchmarks.jobs import embed as job
from benchmarks.peers.files import input_files

BLOCK_ROWS = 8 * job.BATCH_SIZE


class Embedder:
    def __init__(self) -> None:
        self._model = job.load(threads=1)

    def __call__(self, batch: pa.Table) -> pa.Table:
        vectors = job.embed(*self._model, batch["text"].to_pylist())
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return pa.table({"id": batch["id"], "vector": column})


def main(name: str, folder: str, output: str) -> None:
    ray.init(log_to_driver=False)
    ray.cloudpickle.register_pickle_by_value(job)
    ray.data.DataContext.get_current().enable_progress_bars = False
    table = pa.concat_tables(map(pyarrow.json.read_json, input_files(Path(folder))))
    blocks = [table.slice(at, BLOCK_ROWS) for at in range(0, len(table), BLOCK_ROWS)]
    embedded = ray.data.from_arrow(blocks).map_batches(
        Embedder,
        batch_size=job.BATCH_SIZE,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=int(ray.cluster_resources()["CPU"])),
        num_cpus=1,
    )
    result = pa.concat_tables(embedded.iter_batches(batch_size=None, batch_format="pyarrow"))
    Path(output).mkdir()
    pq.write_table(result, Path(output, "part-00000.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
