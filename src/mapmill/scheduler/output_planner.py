"""Plans the writing of an output: the sink of its step's tasks, and the stages that follow them.

Tasks write their parts themselves where they can. Where a part depends on what other tasks find,
such as a table's columns, they store their pairs, and a later stage writes them.

Where a part's work is divided among tasks, each makes a piece of it. The committer appends pieces
of plain lines to each other. Others are stored, and the next stage that reads them joins them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from mapmill.scheduler.splits import TaskInput
from mapmill.scheduler.stages import Planning, PlanSettings, StageOutput, TaskOutput, by_part
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import TABLE_FORMATS
from mapmill.spec.job import JobSpec
from mapmill.spec.table import COLUMN_FORMATS, ONLY_PARTITIONS, OutputTable, SourceTypes
from mapmill.spec.tasks import (
    Read,
    Sink,
    ToOutput,
    ToPairs,
)

# Runs a stage with this label, which reads stored pairs into a sink.
Rewrite = Callable[[str, StageOutput, Sequence[TaskInput], Sink], Planning[StageOutput]]


class OutputPlanner:
    """Plans how one output's pairs become its parts."""

    def __init__(self, settings: PlanSettings, job: JobSpec, rewrite: Rewrite) -> None:
        self._settings, self._run_stage = settings, rewrite
        table = job.table
        self._has_folders = job.has_output_folder or bool(table.partition_by)
        if table.partition_by and settings.single:
            raise UsageError("this job has partition_by, so -o must name a folder")
        all_partitions = table.columns and set(table.columns) == set(table.partition_by)
        if all_partitions and settings.output_format == "parquet":
            raise UsageError(ONLY_PARTITIONS)
        # The output has None as a key, and no bare records.
        self.null_keys = False
        self._table = job.table
        self._sources: tuple[SourceTypes, ...] = ()
        self._misfits: tuple[str, ...] = ()

    @property
    def names_columns(self) -> bool:
        """Whether the job names the columns, so that a None key is a null in one of them."""
        return bool(self._table.columns) and self._settings.output_format in COLUMN_FORMATS

    def table(self, null_group: bool) -> OutputTable | None:
        """What a reader of the output needs to give it the columns of a Parquet output."""
        table, format = self._table, self._settings.output_format
        if format == "pairs":
            table = structs.replace(table, sources=self._sources, null_group=null_group)
        is_needed = table.is_declared or table.sources or table.null_group
        files_suffice = format == "parquet" and not table.partition_by
        return table if is_needed and not files_suffice else None

    def set_sources(self, sources: tuple[SourceTypes, ...]) -> None:
        self._sources = () if self._table.schema else sources

    @property
    def _writes_as_one(self) -> bool:
        settings = self._settings
        return settings.single and settings.output_format not in settings.joined_formats

    def sink(self, in_pieces: bool = False) -> Sink:
        """The output itself, if tasks can write their parts without knowing of each other's."""
        settings, format = self._settings, self._settings.output_format
        several_files = self._has_folders or settings.limits_parts
        appendable = settings.single or (settings.appends_pieces and not several_files)
        joins = self._writes_as_one or (in_pieces and not appendable)
        if format in TABLE_FORMATS or joins:
            draft = not (joins or several_files)
            sources = self._sources if format == "parquet" else ()
            return ToPairs(
                format != "pairs", self.null_keys, draft, sources=sources, misfits=self._misfits
            )
        return ToOutput(null_keys=self.null_keys, elements_only=self._settings.single)

    def finish(
        self, last: StageOutput, stored: bool, awaits_keys: bool
    ) -> Planning[Sequence[TaskOutput]]:
        """The output's parts. `stored` pairs have yet to go to `sink`."""
        if stored:
            self.null_keys = awaits_keys and any(done.result.has_keys for done in last.tasks)
        sink = self.sink(in_pieces=not stored and any(done.piece_of for done in last.tasks))
        if stored:
            label = "survey" if isinstance(sink, ToPairs) else "write"
            last = yield from self._rewrite(label, last, sink)
        if isinstance(sink, ToPairs):
            while not self._settle_types(last):
                last = yield from self._rewrite("survey", last, self.sink())
            return (yield from self._parts_of(last))
        return last.tasks

    def _settle_types(self, surveyed: StageOutput) -> bool:
        """Whether the tasks agree on which columns keep their source's type.

        If not, they agree after at most two more surveys: one with all sources, and one that
        leaves out the misfits.
        """
        found = [each for done in surveyed.tasks if (each := done.result.type_findings)]
        if any(each.sources != len(self._sources) for each in found):
            return False
        misfits = {name for each in found for name in each.misfits}
        self._misfits = tuple(sorted({*self._misfits, *misfits}))
        return all(misfits.isdisjoint(each.kept) for each in found)

    def _parts_of(self, surveyed: StageOutput) -> Planning[Sequence[TaskOutput]]:
        """Keep the drafts if all tasks have found the same layout, and write the other parts."""
        tasks = surveyed.tasks
        layouts = tuple(dict.fromkeys(done.result.layout for done in tasks if done.result.layout))
        breaks = any(done.result.has_line_breaks for done in tasks)
        # A line break in any part of a TSV changes the header of all.
        quoted = breaks and self._settings.output_format == "tsv"
        schemas = {done.result.schema or done.result.layout for done in tasks} - {b""}
        drafts = [
            done.as_part() if len(schemas) == 1 and quoted <= done.result.has_line_breaks else None
            for done in tasks
        ]
        if drafts and all(drafts):
            return list(filter(None, drafts))
        rest = [done for done, draft in zip(tasks, drafts, strict=True) if not draft]
        sink = ToOutput(
            layouts, self.null_keys, breaks, sources=self._sources, misfits=self._misfits
        )
        written = yield from self._rewrite(
            "write", replace(surveyed, tasks=rest), sink, self._writes_as_one
        )
        if not any(drafts):
            return written.tasks
        parts = iter(written.tasks)
        return [draft or next(parts) for draft in drafts]

    def _rewrite(
        self, label: str, stored: StageOutput, sink: Sink, as_one: bool = False
    ) -> Planning[StageOutput]:
        """Read stored pairs once more, part for part, into another sink."""
        parts = [stored] if as_one else [replace(stored, tasks=t) for t in by_part(stored.tasks)]
        reads = [tuple(source.whole() for source in part.sources()) for part in parts]
        inputs = [TaskInput(Read(some), sum(split.end for split in some)) for some in reads]
        return self._run_stage(label, stored, inputs, sink)
