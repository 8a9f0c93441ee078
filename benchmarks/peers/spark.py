"""The same functions on PySpark's RDD API, on every core."""

import json
import math
import os
import sys
import time
from functools import partial
from importlib import import_module
from operator import add
from pathlib import Path
from types import ModuleType

from pyspark import RDD, SparkConf, SparkContext
from pyspark.sql import SparkSession

from benchmarks.peers.files import format_pair, input_files

# Hadoop cuts local files into blocks of this size, so maps and reduces get about equal counts.
PARTITION_BYTES = 32 * 2**20
SETTINGS = {
    "spark.master": "local[*]",
    "spark.app.name": "benchmark",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    # Enough that neither the JVM nor a Python worker spills on any of the workloads.
    "spark.driver.memory": "4g",
    "spark.python.worker.memory": "2g",
}


def map_reduce(job: ModuleType, lines: RDD, partitions: int) -> RDD:
    reducer = job.reducer
    groups = lines.flatMap(partial(job.mapper, None)).groupByKey(partitions)
    return groups.flatMap(lambda group: reducer(*group))


def wordcount(job: ModuleType, lines: RDD, partitions: int) -> RDD:
    return lines.flatMap(partial(job.mapper, None)).reduceByKey(add, partitions)


def sort(job: ModuleType, lines: RDD, partitions: int) -> RDD:
    return lines.flatMap(partial(job.split_key, None)).sortByKey(numPartitions=partitions)


def pagerank(job: ModuleType, lines: RDD, partitions: int) -> RDD:
    """Links and ranks share one partitioner, so the join needs no shuffle."""
    shares = job.shares
    links = lines.flatMap(partial(job.edge, None)).groupByKey(partitions).mapValues(tuple).cache()
    first_rank = job.FIRST_RANK
    ranks = links.mapValues(lambda targets: first_rank)
    for _ in range(job.ROUNDS):
        received = links.join(ranks, partitions).flatMap(lambda row: shares(*row[1]))
        ranks = received.reduceByKey(add, partitions).mapValues(job.damped)
    return ranks


def small_rounds(job: ModuleType, lines: RDD, partitions: int) -> RDD:
    pairs, spread = lines.flatMap(partial(job.start, None)), job.spread
    for _ in range(job.ROUNDS):
        pairs = pairs.flatMap(lambda pair: spread(*pair)).reduceByKey(add, partitions)
    return pairs


def kinds(kind: str, job: ModuleType, records: RDD, partitions: int) -> RDD:
    groups = records.flatMap(partial(job.mapper_of(kind), None)).groupByKey(partitions)
    if kind == "sort-values":
        groups = groups.mapValues(sorted)
    reducer = job.first if kind == "sort-values" else job.reducer
    return groups.flatMap(lambda group: reducer(*group))


PLANS = {plan.__name__: plan for plan in (wordcount, sort, pagerank, small_rounds)}


def records_of(spark: SparkContext, folder: str, partitions: int, parse: bool) -> RDD:
    ending = input_files(Path(folder))[0].suffix if parse else ""
    if ending in (".csv", ".parquet"):
        reader = SparkSession(spark).read
        return (reader.csv(folder, header=True) if ending == ".csv" else reader.parquet(folder)).rdd
    lines = spark.textFile(folder, partitions)
    return lines.map(json.loads) if ending == ".jsonl" else lines


def partition_count(folder: Path, cores: int) -> int:
    """Return a multiple of the cores, so that none idles during the last wave of tasks."""
    size_bytes = sum(path.stat().st_size for path in input_files(folder))
    return cores * math.ceil(size_bytes / PARTITION_BYTES / cores)


def main(name: str, folder: str, output: str, *options: str) -> None:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    job = import_module(f"benchmarks.jobs.{name}")
    conf = SparkConf().setAll(list(SETTINGS.items()))
    conf.set("spark.local.dir", str(Path(output).with_name("spark")))
    with SparkContext(conf=conf) as spark:
        started_s = time.perf_counter()
        partitions = partition_count(Path(folder), spark.defaultParallelism)
        kind = "".join(each[5:] for each in options if each.startswith("kind="))
        plan = partial(kinds, kind) if name == "kinds" else PLANS.get(name, map_reduce)
        pairs = plan(job, records_of(spark, folder, partitions, name == "kinds"), partitions)
        pairs.map(format_pair).saveAsTextFile(output)
        print(f"worked for {time.perf_counter() - started_s:.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
