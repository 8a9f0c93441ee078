"""Input and output in the bucket that `benchmarks.interfaces` has set up."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

BUCKET = "MAPMILL_BENCHMARK_BUCKET"
# The harness itself goes around the delay.
ENDPOINT = "MAPMILL_BENCHMARK_S3"


def url_of(folder: Path) -> str:
    return f"s3://{os.environ[BUCKET]}/{_prefix(folder)}"


def _prefix(folder: Path) -> str:
    return "/".join(folder.parts[-2:])


@cache
def _bucket() -> Any:
    import boto3

    return boto3.resource("s3", endpoint_url=os.environ[ENDPOINT]).Bucket(os.environ[BUCKET])


def upload(source: Path, scratch: Path) -> None:
    if not any(_bucket().objects.filter(Prefix=f"{_prefix(source)}/")):
        for path in source.iterdir():
            _bucket().upload_file(str(path), f"{_prefix(source)}/{path.name}")


def lines(output: Path) -> Iterator[bytes]:
    for part in _bucket().objects.filter(Prefix=f"{_prefix(output)}/part-"):
        yield from part.get()["Body"].read().splitlines(keepends=True)
