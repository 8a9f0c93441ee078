"""The task body: read or fetch, pass through the route's mappers, write to its sink."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice

from msgspec.structs import replace

from mapmill.columns.blocks import BlockWriter
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.readers import files_of, read
from mapmill.formats.rechunk import rechunk
from mapmill.formats.records import ReadContext, Records
from mapmill.job.command import Command
from mapmill.job.model import Job, describe, is_batch, streams
from mapmill.shuffle.reader import choose_bounds
from mapmill.spec.csv_options import CsvOptions
from mapmill.spec.events import BlockWritten, Event
from mapmill.spec.failure import Failure
from mapmill.spec.tasks import (
    Describe,
    FindBounds,
    Read,
    Rechunk,
    Reduce,
    Split,
    TaskResult,
    ToOutput,
    ToPairs,
    ToShuffle,
)
from mapmill.storage.base import read_listing
from mapmill.task.context import TaskContext
from mapmill.task.map import Mapper, make_mapper
from mapmill.task.reduce import ReduceTask
from mapmill.task.sinks import FileSink, FolderSink, ShuffleSink, Sink
from mapmill.task.streaming import variables_of
from mapmill.task.unwritable import run_tracing_output


def run_attempt(ctx: TaskContext, job: Job, report: Callable[[Event], None]) -> TaskResult:
    ctx.csv = CsvOptions.parse(job.csv | ctx.run.csv)
    match work := ctx.task.work:
        case Describe():
            return TaskResult(job=describe(job))
        case Rechunk():
            blocks = []
            for block in rechunk(_reading(ctx), work.file, work.block_bytes, ctx.attempt_files):
                blocks.append(block)
                ctx.status.set_fraction(ctx.status.fraction() + block.share)
                report(BlockWritten(ctx.task.attempt, block))
            return TaskResult(blocks=tuple(blocks))
        case FindBounds():
            outputs = read_listing(ctx.store, work.manifest)
            file = BlockWriter(ctx.attempt_files.create("bounds"))
            file.write([choose_bounds(ctx.store, outputs, work.partitions)])
            return TaskResult((file.commit(),))
        case Read() if _maps_input_to_output(ctx, work):
            return run_tracing_output(ctx, partial(_run_route, ctx, job, work))
        case Read() | Reduce():
            return _run_route(ctx, job, work)


def _maps_input_to_output(ctx: TaskContext, work: Read) -> bool:
    sink = ctx.task.route.sink
    is_last = isinstance(sink, ToOutput) or (isinstance(sink, ToPairs) and sink.survey)
    return is_last and any(split.format != "pairs" for split in work.splits)


def _who(ctx: TaskContext, job: Job, role: str, number: int) -> str:
    who = f"the {role} of {job.step_name(number)}" if job.steps[1:] else f"the {role}"
    ctx.roles[who] = number, role
    return who


def _reading(ctx: TaskContext) -> ReadContext:
    run = ctx.run
    reject = ctx.rejects.add
    if ctx.task.route.rereads_input and run.skip_bad_records:
        reject = _already_listed
    return ReadContext(
        ctx.store,
        run.encoding,
        run.encoding_errors,
        ctx.limits.batch_bytes,
        reject,
        lambda _: None,
        scratch=ctx.limits.scratch,
        buffer_bytes=ctx.limits.buffer_bytes,
        note_page=ctx.note_page,
        csv=ctx.csv,
        count_empty_row=ctx.count_empty_row,
    )


def _already_listed(failure: Failure) -> None:
    pass


def _make_sink(ctx: TaskContext, job: Job) -> Sink:
    sink = ctx.task.route.sink
    if isinstance(sink, ToShuffle):
        return ShuffleSink(
            ctx, job.steps[sink.step], sink.partitions, _who(ctx, job, "combiner", sink.step)
        )
    if isinstance(sink, ToPairs):
        return FileSink(ctx, sink)
    return FolderSink(ctx, sink, job.output_folder) if job.output_folder else FileSink(ctx, sink)


@contextmanager
def _mappers(ctx: TaskContext, job: Job, sink: Sink) -> Iterator[tuple[Mapper, Emit]]:
    """The route's first mapper, and the way to give it the pairs of a reducer."""
    emit: Emit = sink.add
    mappers: list[Mapper] = []
    numbers = ctx.task.route.mappers
    last = max(
        (each for each in numbers if job.steps[each].mapper), default=min(numbers, default=0)
    )
    with ctx.context.cleaning():
        for number in reversed(numbers):
            function, who = job.steps[number].mapper, _who(ctx, job, "mapper", number)
            checked = ctx.checks_output and number == last
            mappers.insert(0, make_mapper(ctx, function, who, emit, checked))
            # Steps share a task only with the step right before them.
            emit = partial(mappers[0].map_pairs, job.step_name(number - 1))
        yield mappers[0] if mappers else make_mapper(ctx, None, "", emit), emit
        for mapper in mappers:
            mapper.close()


def _run_route(ctx: TaskContext, job: Job, work: Read | Reduce) -> TaskResult:
    ctx.gives_lines, ctx.context.task = job.gives_lines, variables_of(ctx.task)
    sink = _make_sink(ctx, job)
    if isinstance(work, Reduce):
        who, records = _who(ctx, job, "reducer", work.step), 0
        if not (reduction := ReduceTask(ctx, job.steps[work.step], who, work)).is_spare:
            with _mappers(ctx, job, sink) as (_, emit):
                records = reduction.run(emit)
    else:
        records = _read(ctx, job, work, sink)
    return replace(
        sink.commit(), records=records, empty_rows=ctx.empty_rows, page_bytes=ctx.page_bytes
    )


def _read(ctx: TaskContext, job: Job, work: Read, sink: Sink) -> int:
    first = next((job.steps[number].mapper for number in ctx.task.route.mappers), None)
    total_bytes = sum(split.end - split.start for split in work.splits) or 1
    earlier_bytes = records = 0
    reading = _reading(ctx)
    reading.undecoded = streams(first)
    reading.advance = lambda done: ctx.status.set_fraction((earlier_bytes + done) / total_bytes)
    ctx.store.expect(ctx.task.blobs())

    def files() -> Iterator[tuple[ReadContext, Split, Callable[[int], object]]]:
        nonlocal earlier_bytes
        for split in work.splits:
            for number, (own, file) in enumerate(files_of(reading, split)):
                in_blocks = isinstance(first, Command) and file.format == "lines"
                own.wants_table = reading.wants_table = in_blocks or is_batch(first)
                yield own, file, partial(_reread, reading, split, number)
            earlier_bytes += split.end - split.start

    if streams(first):  # It is told the name of its file, so it starts anew for each.
        for own, file, reread in files():
            ctx.context.task = variables_of(ctx.task, file)
            with _mappers(ctx, job, sink) as (mapper, _):
                records += _map_file(mapper, own, file, reread)
        return records
    ctx.context.task = variables_of(ctx.task, *work.splits[:1])
    with _mappers(ctx, job, sink) as (mapper, _):
        for own, file, reread in files():
            records += _map_file(mapper, own, file, reread)
    return records


def _reread(reading: ReadContext, split: Split, file_number: int, number: int) -> Records | Pairs:
    quiet = dataclasses.replace(reading, reject=_already_listed, count_empty_row=lambda: None)
    files = islice(files_of(quiet, split), file_number, None)
    return next(islice(read(*next(files)), number, None))


def _map_file(
    mapper: Mapper, reading: ReadContext, file: Split, reread: Callable[[int], object]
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
