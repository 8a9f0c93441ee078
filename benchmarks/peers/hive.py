"""Arrow's own writer of Hive folders, with no Python per record."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import csv

from benchmarks.jobs.by_region import partition_by
from benchmarks.peers.files import input_files


def main(name: str, folder: str, output: str) -> None:
    (path,) = input_files(Path(folder))
    as_text = dict.fromkeys(csv.open_csv(path).schema.names, pa.string())
    rows = csv.open_csv(path, convert_options=csv.ConvertOptions(column_types=as_text))
    ds.write_dataset(
        rows, output, format="parquet", partitioning=partition_by, partitioning_flavor="hive"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
