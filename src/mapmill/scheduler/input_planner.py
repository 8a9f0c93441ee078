"""Plans the reading of a run's inputs: which of them a step reads, and where `--limit` ends each.

Under a limit, tasks first count each input's records in order, until they have enough. Steps then
read just the spans that were counted, so all of them get the same records.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import TypeVar

from mapmill.scheduler.splits import InputSource, Span, Splitting, source_of
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import JOB_INPUT
from mapmill.spec.job import InputFile, JobSpec
from mapmill.spec.tasks import Count, RecordCount
from mapmill.spec.units import KB, MB

T = TypeVar("T")
# Tasks that share the last span each read it from its start, so it is kept short.
_SPAN_BYTES = 16 * MB
_SPANS_IN_TASK = 1000
# A reader reports no progress until it asks for its second chunk.
_FIRST_READ_BYTES = 64 * KB
# Gives more of a pipe or URL, of which a file holds only the start, or nothing yet.
ReadMore = Callable[[InputFile], InputFile]
# Yields the work of a task, and is sent its counts.
Counting = Generator[Count, Sequence[RecordCount], T]


def next_count(counting: Counting[None], counts: Sequence[RecordCount]) -> Count | None:
    """Answer the last task, and return the next, if one is needed."""
    try:
        return counting.send(counts)
    except StopIteration:
        return None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _check_names(job: JobSpec, given: Sequence[str]) -> None:
    steps = [step.name for step in job.steps()]
    read = [name for step in job.steps() for name in step.inputs if name not in steps]
    named = [name for name in dict.fromkeys(read) if name != JOB_INPUT]
    for name in given:
        if name in steps:
            raise UsageError(f"{name!r} names both a step and an input: rename one of them")
    for name in named:
        if name not in given:
            others = _listed(each for each in given if each != JOB_INPUT)
            raise UsageError(
                f"a step reads {name!r}, but no earlier step and no input has that name "
                f"(named inputs: {others}): pass --input {name}=PATH, or in Python a dict of inputs"
            )
    rest, readers = [name for name in given if name not in named], job.readers_of(JOB_INPUT)
    if rest and not readers:
        unread = "the input with no name" if rest[0] == JOB_INPUT else f"the input {rest[0]!r}"
        raise UsageError(
            f"no step reads {unread}: leave it out, or give it a name that the job reads "
            f"({_listed(named)})"
        )
    if readers and not rest:
        raise UsageError(
            f"{readers[0].name} reads the inputs that no step names, and there are none: "
            "give one, or name its input with input=..."
        )


def _spans(source: InputSource, splitting: Splitting) -> Iterator[InputSource]:
    size = source.blob.size
    if size <= _SPAN_BYTES or not splitting.is_seekable(source):
        yield source
        return
    for start in range(0, size, _SPAN_BYTES):
        end = min(start + _SPAN_BYTES, size)
        yield replace(source, span=Span(start, end, end - start))


class InputPlanner:
    """A run's inputs by name. Creating it checks their names against those that the job reads."""

    def __init__(
        self,
        job: JobSpec,
        files: Sequence[InputFile],
        names: Sequence[str],
        format: str | None,
        splitting: Splitting,
    ) -> None:
        """`names` may add inputs that have no files. `format` overrides the job's."""
        self._job, self._files, self._splitting = job, files, splitting
        given = dict.fromkeys(chain(names, (file.input_name for file in files)))
        self.names = list(given) or [JOB_INPUT]
        _check_names(job, self.names)
        self._formats = {name: format or job.format_of(name) for name in self.names}
        self.sources = list(map(self._source_of, files))
        self._readers: defaultdict[str, set[int]] = defaultdict(set)
        # The inputs that have as many records as the limit, or more.
        self.limited: list[str] = []

    def _source_of(self, file: InputFile) -> InputSource:
        return source_of(file, self._formats[file.input_name])

    def names_in(self, name: str) -> list[str]:
        """The inputs that a step reads if its `input` has this name. A step's name gives none."""
        if name != JOB_INPUT:
            return [name] if name in self.names else []
        named = {each for step in self._job.steps() for each in step.inputs} - {JOB_INPUT}
        return [each for each in self.names if each not in named]

    def sources_of(self, names: Sequence[str]) -> list[InputSource]:
        wanted = set(names)
        return [source for source in self.sources if source.input_name in wanted]

    def read_by(self, step: int, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Note that a step reads these inputs, and return the steps that have read each before."""
        earlier = {name: tuple(sorted(self._readers[name])) for name in names}
        for name in names:
            self._readers[name].add(step)
        return earlier

    def limit(self, limit: int, read_more: ReadMore | None) -> Counting[None]:
        """Keep as sources only the spans that hold each input's first records."""
        left, kept = dict.fromkeys(self.names, limit), list[InputSource]()
        listed = zip(self._files, self.sources, strict=True)
        for (name, partial), run in groupby(listed, lambda e: (e[0].input_name, e[0].partial)):
            if partial:
                assert read_more
                for file, _ in run:
                    kept += yield from self._first_of_pipe(file, left, read_more)
            else:
                kept += yield from self._first((source for _, source in run), name, left)
        self.sources, self.limited = kept, [name for name in self.names if not left[name]]

    def _first(
        self, sources: Iterable[InputSource], name: str, left: dict[str, int]
    ) -> Counting[list[InputSource]]:
        spans = (span for source in sources for span in _spans(source, self._splitting))
        kept = []
        while left[name] and (some := list(islice(spans, _SPANS_IN_TASK))):
            counts = yield Count(tuple(source.whole() for source in some), left[name])
            for source, count in zip(some, counts, strict=False):
                left[name] -= count.records
                if count.records:
                    kept.append(self._counted(source, count, is_last=not left[name]))
        return kept

    def _first_of_pipe(
        self, file: InputFile, left: dict[str, int], read_more: ReadMore
    ) -> Counting[list[InputSource]]:
        name = file.input_name
        if left[name] and not file.blob.size:
            file = read_more(file)
        while file.partial and left[name]:
            source = self._source_of(file)
            (count,) = yield Count((source.whole(),), left[name], partial=True)
            if count.records:
                left[name] = 0
                return [self._counted(source, count, is_last=True)]
            file = read_more(file)
        return (yield from self._first([self._source_of(file)], name, left))

    def _counted(self, source: InputSource, count: RecordCount, is_last: bool) -> InputSource:
        """A whole span that can be split by bytes needs no range of records."""
        if not is_last and self._splitting.is_seekable(source):
            return source
        whole = source.whole()
        size = min(count.size_bytes or _FIRST_READ_BYTES, source.size) if is_last else source.size
        return replace(source, span=Span(whole.start, whole.end, size, count.records))
