"""Records from across the inputs: the beginning, middle and end of files from first to last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mapmill.columns import values
from mapmill.columns.pairs import Pairs
from mapmill.formats.readers import files_of, read
from mapmill.formats.records import ReadContext, refuse
from mapmill.runner.options import Options
from mapmill.scheduling.splits import InputSource, Splitting
from mapmill.spec.csv_options import CsvOptions
from mapmill.spec.errors import JobFailed, TaskError
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB, MB
from mapmill.storage.anywhere import RoutingStore

_FILES, _PLACES, _SAMPLE_BYTES, _MOST_RECORDS = 12, 3, 12 * MB, 120_000
_TAIL_BYTES = 30 * KB


@dataclass(frozen=True)
class Record:
    source: str
    # Frozen, so that no run can change it for the next.
    value: Any
    # Of an earlier run's pair, which is then the value.
    is_pair: bool = False


@dataclass(frozen=True)
class Sample:
    # Each of neighbouring records.
    stretches: list[list[Record]]
    # How many records all inputs have, about.
    total_records: float

    def some(self, count: int) -> list[Record]:
        each = -(-count // (len(self.stretches) or 1))
        head = each - each // 3
        ends = (own[:head] + own[max(len(own) - each // 3, head) :] for own in self.stretches)
        return [record for stretch in ends for record in stretch]


def _stretch(
    split: Split, reading: ReadContext, most_bytes: int, most: int
) -> tuple[list[Record], int]:
    """Also return how many stored bytes they took."""
    records, sizes = list[Record](), [0]
    reading.advance = sizes.append
    files = files_of(reading, split)
    for source, batch in ((file.source, each) for own, file in files for each in read(own, file)):
        if len(records) >= most or (sizes[-1] >= most_bytes and records):
            return records, sizes[-1]
        is_pair = isinstance(batch, Pairs)
        items = (
            zip(values.decode(batch.keys), values.decode(batch.values), strict=True)
            if isinstance(batch, Pairs)
            else batch.items
        )
        records += (Record(source, values.snapshot(item), is_pair) for item in items)
    return records, split.end - split.start


def _splits(source: InputSource, splitting: Splitting) -> Iterator[Split]:
    size, places = source.blob.size, _PLACES if splitting.is_seekable(source) else 1
    for at in range(places):
        start, end = at * size // places, (at + 1) * size // places
        yield source.split(max(start, size - _TAIL_BYTES) if 0 < at == places - 1 else start, end)


def draw(sources: Sequence[InputSource], options: Options, undecoded: bool) -> Sample:
    step = max((len(sources) - 1) / (_FILES - 1), 1)
    chosen = [sources[round(at * step)] for at in range(min(len(sources), _FILES))]
    splits = [
        each for source in chosen for each in _splits(source, Splitting(None, options.encoding))
    ]
    reject = (lambda _: None) if options.skip_bad_records else refuse
    reading = ReadContext(
        RoutingStore(), options.encoding, options.encoding_errors, 32 * KB, reject, print
    )
    reading.undecoded, reading.csv = undecoded, CsvOptions.parse(options.csv)
    limits = _SAMPLE_BYTES // (len(splits) or 1), _MOST_RECORDS // (len(splits) or 1)
    try:
        drawn = [_stretch(split, reading, *limits) for split in splits]
    except TaskError as error:
        raise JobFailed(error.failure) from None
    per_byte = sum(len(records) for records, _ in drawn) / (sum(size for _, size in drawn) or 1)
    stretches = [records for records, _ in drawn if records]
    return Sample(stretches, per_byte * sum(source.blob.size for source in sources))
