"""Divides map tasks into pieces by their records, where whole tasks would leave workers idle.

Splits are sized in bytes, which say nothing of how long a mapper takes. So a small input is
counted, and each piece reads its splits from their start but maps only its own range of records.
Counts only place the bounds: a split's last range is open, so a wrong count loses no record.
"""

import heapq
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from math import ceil

from msgspec import structs

from mapmill.scheduler.reduce_planner import later_steps
from mapmill.scheduler.splits import FILE_COST_BYTES, InputSource, Splitting, TaskInput
from mapmill.spec.formats import ARCHIVE_FORMATS, FUNCTION
from mapmill.spec.job import JobSpec, StepSpec
from mapmill.spec.tasks import ALL_RECORDS, Count, Read, Rechunk, RecordCount, Split, splits_of
from mapmill.spec.units import KB, MB

# One task counts this much in a moment, and pieces can afford to read it again.
_SMALL_BYTES = 4 * MB
# The share of the workers' time that whole tasks must fill. Large pieces cost more to read.
_BUSY_ENOUGH, _BUSY_ENOUGH_IF_LARGE = 0.8, 0.6
# More pieces than workers even out files of different sizes.
_MAX_PIECES_PER_WORKER, _BUSY_PIECES = 4, 0.9
# With more files than this, and than there may be pieces, tasks are divided only between files.
_MAX_COUNTED_FILES = 64
# A block of these formats goes to one split, and may be this large. A row group has no limit.
_BLOCK_BYTES = {"given": 256 * KB, "arrow": MB, "pairs": MB, "parquet": sys.maxsize}


def may_divide_maps(
    job: JobSpec, mapping: Sequence[StepSpec], sources: Sequence[InputSource], splitting: Splitting
) -> bool:
    """Whether it could pay, and is safe, to divide the tasks that run these steps' mappers."""
    # A cached task must not depend on the other files.
    is_cached = splitting.file_by_file and any(source.input_name for source in sources)
    if is_cached or splitting.split_bytes or not any(step.has_own_mapper for step in mapping):
        return False
    if mapping[-1].shuffles:
        # A reducer merges what `finish()` yields, but an adapter may count on seeing a small file
        # whole, as in its own framework.
        return not any(step.reads_lines for step in mapping)
    return not any(step.mapper_sees_task for step in (*mapping, *later_steps(job, mapping[-1])))


def _busy_share(sizes: Sequence[int], workers: int) -> float:
    """The share of their time that workers are busy, if they take tasks of these sizes in order."""
    ends = [0] * workers
    for size in sizes:
        heapq.heapreplace(ends, ends[0] + size)
    return sum(sizes) / (workers * max(ends)) if any(sizes) else 1


def _content_bytes(task: TaskInput) -> int:
    return max(task.weight - FILE_COST_BYTES * len(splits_of(task.work)), 1)


def _block_of(task: TaskInput) -> object:
    """Equal for neighbouring tasks of which one may get all the records."""
    split, *others = splits_of(task.work)
    if others or split.records or split.format not in _BLOCK_BYTES:
        return id(task)
    return split.blob, split.start // _BLOCK_BYTES[split.format]


def _least_even_sizes(tasks: Sequence[TaskInput]) -> Iterator[int]:
    """The sizes in bytes that the tasks may turn out to have."""
    for _, (task, *others) in groupby(tasks, _block_of):
        if isinstance(task.work, Rechunk):
            blocks, rest = divmod(task.weight, task.work.block_bytes)
            yield from [task.work.block_bytes] * blocks + [rest]
        else:
            yield sum(map(_content_bytes, (task, *others)))


def _is_divisible(split: Split) -> bool:
    """A format function is the user's code, which must not run again for each piece."""
    if split.format in ARCHIVE_FORMATS:
        return split.member_format != FUNCTION
    return split.format not in ("files", "bytes", FUNCTION)


def _range_of(split: Split, first: int, end: int, records: int) -> Split:
    """The records `first:end` of a split that is thought to have `records`."""
    if end - first == records:
        return split
    start = split.records[0] if split.records else 0
    is_last = end == records and not split.records
    return structs.replace(split, records=(start + first, start + end), open_ended=is_last)


class MapDivision:
    """Decides whether a stage's tasks are divided, what must be counted first, and the pieces."""

    def __init__(
        self, tasks: Sequence[TaskInput], sources: Sequence[InputSource], splitting: Splitting
    ) -> None:
        self._tasks = tasks
        self._splits = [split for task in tasks for split in splits_of(task.work)]
        self._is_small = sum(map(_content_bytes, tasks)) <= _SMALL_BYTES
        # Large pieces cost too much to be made for workers that may never come.
        self._workers = splitting.most_workers if self._is_small else splitting.workers
        self._enough = _BUSY_ENOUGH if self._is_small else _BUSY_ENOUGH_IF_LARGE
        # Parquet alone is counted without being read.
        can_count = self._is_small or all(
            split.format == "parquet" and not split.compression for split in self._splits
        )
        self.is_needed = (
            bool(self._splits)
            and can_count
            and _busy_share(list(_least_even_sizes(tasks)), self._workers) < self._enough
        )
        self._records: dict[Split, int] = {}
        if self.is_needed:
            self._records = dict(self._known_records(sources))

    def _known_records(self, sources: Sequence[InputSource]) -> Iterator[tuple[Split, int]]:
        """A split that is to stay whole counts as one record."""
        stored = {source.whole(): source.records for source in sources if source.records}
        many = len(sources) > max(_MAX_COUNTED_FILES, _MAX_PIECES_PER_WORKER * self._workers)
        for split in self._splits:
            if not _is_divisible(split):
                yield split, 1
            elif split.records:
                yield split, split.records[1] - split.records[0]
            elif split in stored:
                yield split, stored[split]
            elif not split.blob.size:
                yield split, 0
            elif many:
                yield split, 1

    def count(self) -> Count | None:
        """The work of counting the splits whose records are not known, if there are any."""
        unknown = tuple(split for split in self._splits if split not in self._records)
        return Count(unknown, ALL_RECORDS, estimates=True) if unknown else None

    def pieces(self, counts: Sequence[RecordCount], batch_size: int) -> Iterator[TaskInput]:
        """All but the last piece of each task hold whole batches of `batch_size` records."""
        if work := self.count():
            self._records |= zip(work.splits, (count.records for count in counts), strict=False)
        sizes = [sum(map(self._records_of, splits_of(task.work))) for task in self._tasks]
        bounds = self._even_bounds(sizes, batch_size)
        for number, (task, own) in enumerate(zip(self._tasks, bounds, strict=True)):
            if len(own) == 2:
                yield task
            else:
                # Large pieces are worth a part each.
                part = task.piece_of or (f"task {number}" if self._is_small else "")
                yield from self._cut(replace(task, piece_of=part), own)

    def _records_of(self, split: Split) -> int:
        return self._records.get(split, 0)

    def _even_bounds(self, sizes: Sequence[int], batch_size: int) -> list[list[int]]:
        """Where to cut tasks with these numbers of records, into as few pieces as will do."""

        def cut(records: int, stage_pieces: int) -> list[int]:
            batches = ceil(records / batch_size)
            pieces = max(min(ceil(records * stage_pieces / max(sum(sizes), 1)), batches), 1)
            return [*(batches * at // pieces * batch_size for at in range(pieces)), records]

        def busy(bounds: list[list[int]]) -> float:
            ranges = chain.from_iterable(map(pairwise, bounds))
            return _busy_share([end - first for first, end in ranges], self._workers)

        best = [[0, records] for records in sizes]
        if busy(best) >= self._enough:
            return best
        for each in range(1, _MAX_PIECES_PER_WORKER + 1 if self._is_small else 2):
            best = max(best, [cut(records, each * self._workers) for records in sizes], key=busy)
            if busy(best) >= _BUSY_PIECES:
                break
        return best

    def _cut(self, task: TaskInput, bounds: list[int]) -> Iterator[TaskInput]:
        pieces: list[list[Split]] = [[] for _ in bounds[1:]]
        at = position = 0
        for split in splits_of(task.work):
            start, records = position, self._records_of(split)
            if not records:  # It is still read, for its faults and its types.
                pieces[at].append(split)
            while position < start + records:
                at += position == bounds[at + 1]
                end = min(start + records, bounds[at + 1])
                pieces[at].append(_range_of(split, position - start, end - start, records))
                position = end
        for splits, (first, end) in zip(pieces, pairwise(bounds), strict=True):
            weight = ceil(task.weight * (end - first) / bounds[-1])
            yield replace(task, work=Read(tuple(splits)), weight=weight)
