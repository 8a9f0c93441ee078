"""The reader of each input format."""

from collections.abc import Callable, Iterator

from mapmill.columns.pairs import Pairs
from mapmill.formats.binary import read_given, read_pairs, read_parquet
from mapmill.formats.csv_rows import read_csv
from mapmill.formats.lines import read_bytes, read_file, read_jsonl, read_lines, read_path
from mapmill.formats.records import Reading, Records
from mapmill.spec.formats import PATHS
from mapmill.spec.tasks import Split

_READERS: dict[str, Callable[[Reading, Split], Iterator[Records | Pairs]]] = {
    "lines": read_lines,
    "jsonl": read_jsonl,
    "csv": read_csv,
    "tsv": read_csv,
    "parquet": read_parquet,
    "files": read_file,
    "bytes": read_bytes,
    "pairs": read_pairs,
    PATHS: read_path,
    "given": read_given,
}


def read(reading: Reading, split: Split) -> Iterator[Records | Pairs]:
    return _READERS[split.format](reading, split)
