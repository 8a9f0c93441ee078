"""The same functions on Ray Data, in batches, on the cluster at RAY_ADDRESS."""

import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data.aggregate import Sum
from ray.data.context import ShuffleStrategy

from benchmarks.jobs import sort, wordcount
from benchmarks.peers.files import input_files

BLOCK_BYTES = 16 * 2**20


def mapped(mapper, combine: bool, batch: pa.Table) -> pa.Table:
    keys, values = [], []
    for line in batch["text"].to_pylist():
        for key, value in mapper(None, line):
            keys.append(key)
            values.append(value)
    table = pa.table({"key": keys, "value": values})
    if not combine:
        return table
    summed = table.group_by("key", use_threads=False).aggregate([("value", "sum")])
    return pa.table({"key": summed["key"], "value": summed["value_sum"]})


def write_text(output: str, blocks) -> None:
    Path(output).mkdir()
    for number, block in enumerate(blocks):
        texts = [column.cast(pa.string()) for column in block.columns]
        lines = pc.binary_join_element_wise(*texts, "\t").to_pylist()
        Path(output, f"part-{number:05}.txt").write_text("\n".join([*lines, ""]))


def main(name: str, folder: str, output: str) -> None:
    ray.init(log_to_driver=False)
    for module in (sort, wordcount):
        ray.cloudpickle.register_pickle_by_value(module)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, name == "sort"
    # The default reserves CPUs for actors, which two cores cannot spare.
    context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
    context.target_max_block_size = BLOCK_BYTES
    lines = ray.data.read_text(list(map(str, input_files(Path(folder)))), drop_empty_lines=False)
    work = (
        partial(mapped, sort.split_key, False)
        if name == "sort"
        else partial(mapped, wordcount.mapper, True)
    )
    pairs = lines.map_batches(work, batch_format="pyarrow", batch_size=None)
    result = pairs.sort("key") if name == "sort" else pairs.groupby("key").aggregate(Sum("value"))
    write_text(output, result.iter_batches(batch_size=None, batch_format="pyarrow"))


if __name__ == "__main__":
    main(*sys.argv[1:])
