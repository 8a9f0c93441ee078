"""Batch mappers, combiners, readers, loops and awkward inputs."""

from benchmarks.answers import Ranks
from benchmarks.datasets import Dataset
from benchmarks.engines import DUCKDB, MAPMILL, PLAIN, PYSPARK
from benchmarks.model import Case, Contender, Figure, Group, time_ratio

CORPUS = Dataset("corpus")
CLICKS = Dataset("clicks")
# Start-up and the last task leave a core idle for a while, so 80% of two counts as both.
TWO_BUSY_CORES = 1.6

CASES = (
    Case(
        "batch",
        [
            Contender("mapmill", MAPMILL, "wordcount_batch", CORPUS),
            Contender("duckdb", DUCKDB, "wordcount", CORPUS),
        ],
    ),
    Case(
        "combiner",
        [
            Contender("mr.sum", MAPMILL, "wordcount", CORPUS),
            Contender("python", MAPMILL, "wordcount_combiner", CORPUS),
        ],
    ),
    Case(
        "jsonl",
        [
            Contender("jsonl", MAPMILL, "sessions_jsonl", CLICKS),
            Contender("json.loads", MAPMILL, "sessions", CLICKS, ["--input-format", "lines"]),
        ],
    ),
    Case(
        "pagerank",
        [
            Contender(engine.name, engine, "pagerank", Dataset("edges"))
            for engine in (MAPMILL, PYSPARK, PLAIN)
        ],
        answer=Ranks,
    ),
    Case(
        "figures",
        [
            Contender("without", MAPMILL, "index_unmeasured", Dataset("documents")),
            Contender("with", MAPMILL, "index", Dataset("documents")),
        ],
    ),
    Case(
        "gzip",
        [
            Contender("uncompressed", MAPMILL, "wordcount", Dataset("archive")),
            Contender("gzip", MAPMILL, "wordcount", Dataset("archive-gzip")),
        ],
    ),
    Case(
        "many-files",
        [
            Contender("one file", MAPMILL, "wordcount", Dataset("notes-joined")),
            Contender("many files", MAPMILL, "wordcount", Dataset("notes")),
        ],
    ),
)

FIGURES = (
    Figure("batch: mapmill / duckdb", time_ratio("batch", "mapmill", "duckdb"), at_most=1.3),
    Figure("combiner: python / mr.sum", time_ratio("combiner", "python", "mr.sum"), at_most=1.3),
    Figure("jsonl: json.loads / jsonl", time_ratio("jsonl", "json.loads", "jsonl"), at_least=1.3),
    Figure("pagerank: pyspark / mapmill", time_ratio("pagerank", "pyspark", "mapmill"), at_least=3),
    Figure("pagerank: plain / mapmill", time_ratio("pagerank", "plain", "mapmill")),
    Figure(
        "gzip: CPU seconds / wall seconds",
        lambda results: results["gzip"]["gzip"].busy_cores,
        at_least=TWO_BUSY_CORES,
    ),
    Figure("figures: with / without", time_ratio("figures", "with", "without"), at_most=1.03),
    Figure("gzip: gzip / uncompressed", time_ratio("gzip", "gzip", "uncompressed")),
    Figure("many-files: many / one", time_ratio("many-files", "many files", "one file"), at_most=3),
)

GROUP = Group("pipelines", CASES, FIGURES)
