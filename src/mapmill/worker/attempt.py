"""The task body: read or fetch, pass through the route's mappers, write to its sink."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice

from msgspec.structs import replace

from mapmill.columns.blocks import BlockWriter
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.cutting import cut
from mapmill.formats.readers import files_of, read
from mapmill.formats.records import Reading, Records
from mapmill.job.command import Command
from mapmill.job.describe import describe
from mapmill.job.model import Job, is_batch, streams
from mapmill.shuffle.ranges import choose_bounds
from mapmill.spec.csv_options import CsvOptions
from mapmill.spec.events import BlockCut, Event
from mapmill.spec.failure import Failure
from mapmill.spec.tasks import (
    Cut,
    Describe,
    FindBounds,
    Read,
    Reduce,
    Split,
    TaskResult,
    ToOutput,
    ToPairs,
    ToShuffle,
)
from mapmill.storage.base import read_listing
from mapmill.worker.folders import FolderSink
from mapmill.worker.mapping import Mapper, make_mapper
from mapmill.worker.reducing import Reduction
from mapmill.worker.scope import Scope
from mapmill.worker.sinks import FileSink, ShuffleSink, Sink
from mapmill.worker.streaming import variables_of
from mapmill.worker.unwritable import run_tracing_output


def run_attempt(scope: Scope, job: Job, report: Callable[[Event], None]) -> TaskResult:
    scope.csv = CsvOptions.parse(job.csv | scope.run.csv)
    match work := scope.task.work:
        case Describe():
            return TaskResult(job=describe(job))
        case Cut():
            blocks = []
            for block in cut(_reading(scope), work.file, work.block_bytes, scope.outbox):
                blocks.append(block)
                scope.beacon.set_fraction(scope.beacon.fraction() + block.share)
                report(BlockCut(scope.task.attempt, block))
            return TaskResult(blocks=tuple(blocks))
        case FindBounds():
            outputs = read_listing(scope.store, work.manifest)
            file = BlockWriter(scope.outbox.create("bounds"))
            file.write([choose_bounds(scope.store, outputs, work.partitions)])
            return TaskResult((file.commit(),))
        case Read() if _maps_input_to_output(scope, work):
            return run_tracing_output(scope, partial(_run_route, scope, job, work))
        case Read() | Reduce():
            return _run_route(scope, job, work)


def _maps_input_to_output(scope: Scope, work: Read) -> bool:
    sink = scope.task.route.sink
    is_last = isinstance(sink, ToOutput) or (isinstance(sink, ToPairs) and sink.survey)
    return is_last and any(split.format != "pairs" for split in work.splits)


def _who(scope: Scope, job: Job, role: str, number: int) -> str:
    who = f"the {role} of {job.step_name(number)}" if job.steps[1:] else f"the {role}"
    scope.roles[who] = number, role
    return who


def _reading(scope: Scope) -> Reading:
    run = scope.run
    reject = scope.rejects.add
    if scope.task.route.rereads_input and run.skip_bad_records:
        reject = _already_listed
    return Reading(
        scope.store,
        run.encoding,
        run.encoding_errors,
        scope.limits.batch_bytes,
        reject,
        lambda _: None,
        scratch=scope.limits.scratch,
        buffer_bytes=scope.limits.buffer_bytes,
        note_page=scope.note_page,
        csv=scope.csv,
        count_empty_row=scope.count_empty_row,
    )


def _already_listed(failure: Failure) -> None:
    pass


def _make_sink(scope: Scope, job: Job) -> Sink:
    sink = scope.task.route.sink
    if isinstance(sink, ToShuffle):
        return ShuffleSink(
            scope, job.steps[sink.step], sink.partitions, _who(scope, job, "combiner", sink.step)
        )
    if isinstance(sink, ToPairs):
        return FileSink(scope, sink)
    return (
        FolderSink(scope, sink, job.output_folder) if job.output_folder else FileSink(scope, sink)
    )


@contextmanager
def _mappers(scope: Scope, job: Job, sink: Sink) -> Iterator[tuple[Mapper, Emit]]:
    """The route's first mapper, and the way to give it the pairs of a reducer."""
    emit: Emit = sink.add
    mappers: list[Mapper] = []
    numbers = scope.task.route.mappers
    last = max(
        (each for each in numbers if job.steps[each].mapper), default=min(numbers, default=0)
    )
    with scope.context.cleaning():
        for number in reversed(numbers):
            function, who = job.steps[number].mapper, _who(scope, job, "mapper", number)
            checked = scope.checks_output and number == last
            mappers.insert(0, make_mapper(scope, function, who, emit, checked))
            # Steps share a task only with the step right before them.
            emit = partial(mappers[0].map_pairs, job.step_name(number - 1))
        yield mappers[0] if mappers else make_mapper(scope, None, "", emit), emit
        for mapper in mappers:
            mapper.close()


def _run_route(scope: Scope, job: Job, work: Read | Reduce) -> TaskResult:
    scope.gives_lines, scope.context.task = job.gives_lines, variables_of(scope.task)
    sink = _make_sink(scope, job)
    if isinstance(work, Reduce):
        who, records = _who(scope, job, "reducer", work.step), 0
        if not (reduction := Reduction(scope, job.steps[work.step], who, work)).is_spare:
            with _mappers(scope, job, sink) as (_, emit):
                records = reduction.run(emit)
    else:
        records = _read(scope, job, work, sink)
    return replace(
        sink.commit(), records=records, empty_rows=scope.empty_rows, page_bytes=scope.page_bytes
    )


def _read(scope: Scope, job: Job, work: Read, sink: Sink) -> int:
    first = next((job.steps[number].mapper for number in scope.task.route.mappers), None)
    total_bytes = sum(split.end - split.start for split in work.splits) or 1
    earlier_bytes = records = 0
    reading = _reading(scope)
    reading.undecoded = streams(first)
    reading.advance = lambda done: scope.beacon.set_fraction((earlier_bytes + done) / total_bytes)
    scope.store.expect(scope.task.blobs())

    def files() -> Iterator[tuple[Reading, Split, Callable[[int], object]]]:
        nonlocal earlier_bytes
        for split in work.splits:
            for number, (own, file) in enumerate(files_of(reading, split)):
                in_blocks = isinstance(first, Command) and file.format == "lines"
                own.wants_table = reading.wants_table = in_blocks or is_batch(first)
                yield own, file, partial(_reread, reading, split, number)
            earlier_bytes += split.end - split.start

    if streams(first):  # It is told the name of its file, so it starts anew for each.
        for own, file, reread in files():
            scope.context.task = variables_of(scope.task, file)
            with _mappers(scope, job, sink) as (mapper, _):
                records += _map_file(mapper, own, file, reread)
        return records
    scope.context.task = variables_of(scope.task, *work.splits[:1])
    with _mappers(scope, job, sink) as (mapper, _):
        for own, file, reread in files():
            records += _map_file(mapper, own, file, reread)
    return records


def _reread(reading: Reading, split: Split, file_number: int, number: int) -> Records | Pairs:
    quiet = dataclasses.replace(reading, reject=_already_listed, count_empty_row=lambda: None)
    files = islice(files_of(quiet, split), file_number, None)
    return next(islice(read(*next(files)), number, None))


def _map_file(
    mapper: Mapper, reading: Reading, file: Split, reread: Callable[[int], object]
) -> int:
    records = number = 0
    # Neither `enumerate` nor `batch` may keep a very long record while the next is read.
    for batch in read(reading, file):
        records += _map(mapper, file.source, batch, partial(reread, number))
        number += 1  # noqa: SIM113
        del batch
    return records


def _map(mapper: Mapper, source: str, batch: Records | Pairs, again: Callable[[], object]) -> int:
    if isinstance(batch, Pairs):
        mapper.map_pairs(source, batch)
        return len(batch)
    batch.again = again
    mapper.map_records(batch)
    return len(batch.items)
