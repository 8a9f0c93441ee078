"""Every kind of key, value, shape and format, beside PySpark and at a tenth of the size."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import bucket
from benchmarks.datasets import Dataset
from benchmarks.engines import API, CLUSTER, MAPMILL, ON_S3, PYSPARK
from benchmarks.jobs.kinds import KINDS
from benchmarks.model import Case, Contender, Figure, Group, time_ratio

LINKS = Dataset("edges", 0.3)


def _as_text(output: Path) -> Iterator[bytes]:
    from mapmill.client.output_reader import OutputReader

    return (f"{key}\t{value}\n".encode() for key, value in OutputReader.at(str(output)).pairs())


def _other_interfaces(ours: Contender) -> Iterator[Contender]:
    if bucket.BUCKET in os.environ and "--memory" not in ours.options:
        yield replace(ours, label="api", engine=API)
        yield replace(ours, label="coordinator", engine=CLUSTER)
        for place in ("server", "ray"):
            yield replace(ours, label=place, options=[*ours.options, "--on", place])
        yield replace(ours, label="s3", engine=ON_S3, prepare=bucket.upload, read=bucket.lines)


def _case(
    name: str, job: str, dataset: Dataset, *options: str, more: tuple[Contender, ...] = ()
) -> Case:
    ours = Contender("mapmill", MAPMILL, job, dataset, options, once=True)
    tenth = replace(ours, label="tenth", dataset=replace(dataset, scale=dataset.scale / 10))
    spark = replace(ours, label="pyspark", engine=PYSPARK)
    return Case(f"wide-{name}", [ours, spark, tenth, *more, *_other_interfaces(ours)])


def _plain(label: str, *options: str, dataset: Dataset = LINKS) -> Contender:
    return Contender(label, MAPMILL, "kinds", dataset, options, once=True, read=_as_text)


# Each is set against PySpark's time on plain text.
VARIANTS = (
    *(_plain(f"{count} reducers", "-r", count) for count in ("1", "1000")),
    *(
        _plain(f"from {end}", dataset=replace(LINKS, generator=f"edges-{end}"))
        for end in ("xz", "zst")
    ),
    *(
        _plain(f"to {name}", "--output-format", name)
        for name in ("jsonl", "csv", "parquet", "pairs")
    ),
    *(_plain(f"to {name}", "--compress", name) for name in ("gzip", "zstd")),
)
CASES = [
    _case("plain", "kinds", LINKS, more=VARIANTS),
    *(
        _case(kind, "kinds", LINKS, "--param", f"kind={kind}")
        for kind in [*KINDS, "sort-values"][1:]
    ),
    *(
        _case(f"from-{end}", "kinds", replace(LINKS, generator=f"edges-{end}"))
        for end in ("jsonl", "csv", "parquet", "gz", "bz2")
    ),
    _case("ten-times-memory", "hot_key", Dataset("numbered-lines"), "--memory", "100MB"),
    _case("small", "wordcount", Dataset("books")),
    _case("one-large-file", "wordcount", Dataset("corpus")),
    _case("tiny-files", "wordcount", Dataset("notes", 0.02)),
    _case("small-rounds", "small_rounds", Dataset("edges", 0.002)),
]


def _figures(case: Case) -> Iterator[Figure]:
    for label in [each.label for each in case.contenders if each.label not in ("pyspark", "tenth")]:
        yield Figure(f"{case.name}: pyspark / {label}", time_ratio(case.name, "pyspark", label), 2)
    yield Figure(
        f"{case.name}: full / tenth", time_ratio(case.name, "mapmill", "tenth"), at_most=12
    )


GROUP = Group("width", CASES, [figure for case in CASES for figure in _figures(case)])
