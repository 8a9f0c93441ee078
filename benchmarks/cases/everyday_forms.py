"""The everyday jobs in other formats, through the Python API, on S3, and at other sizes."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import bucket
from benchmarks.cases import everyday
from benchmarks.engines import API, ON_S3
from benchmarks.model import Case, Contender, Group


def _pairs(output: Path | str) -> Iterator[bytes]:
    from mapmill.client.output_reader import OutputReader

    for pair in OutputReader.at(str(output)).pairs():
        yield json.dumps(pair, sort_keys=True, default=str).encode()


def _forms(ours: Contender) -> Iterator[Contender]:
    data = ours.dataset
    yield ours
    yield replace(ours, label="api", engine=API)
    if data.generator.startswith("web-"):
        options = [option.replace("gzip", "zstd") for option in ours.options]
        zstd = replace(data, generator=f"{data.generator}-zstd")
        yield replace(ours, label="zstd", dataset=zstd, options=options)
    if data.generator == "web-corpus":
        table = replace(data, generator="web-corpus-parquet")
        yield replace(ours, label="parquet", dataset=table, options=["--output-format", "parquet"])
    if bucket.BUCKET in os.environ:
        on_s3 = replace(ours, label="s3", engine=ON_S3, prepare=bucket.upload)
        yield replace(on_s3, read=lambda output: _pairs(bucket.url_of(output)))
    yield replace(ours, label="tenth", dataset=replace(data, scale=0.1))
    yield replace(ours, label="ten times", dataset=replace(data, scale=10))


CASES = [
    Case(f"{case.name}-forms", list(_forms(replace(case.contenders[0], once=True, read=_pairs))))
    for case in everyday.CASES
]
GROUP = Group("everyday-forms", CASES, [])
