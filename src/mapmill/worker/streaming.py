"""Commands as mappers, combiners and reducers."""

import re
from collections.abc import Sequence

import pyarrow.compute as pc

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.fields import leading_fields, split_lines
from mapmill.formats.records import Lines, Records
from mapmill.formats.render import render_lines
from mapmill.job.command import Command
from mapmill.keys.hashing import hash_partitions
from mapmill.shuffle.groups import DictEncoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place, show
from mapmill.spec.formats import RAW
from mapmill.spec.tasks import Reduce, Split, TaskSpec
from mapmill.worker.piping import Pipe
from mapmill.worker.scope import TaskContext

# Hadoop sets each variable under its name from version 1 as well.
_OLD_NAMES = {
    "mapreduce_job_id": "mapred_job_id",
    "mapreduce_task_id": "mapred_tip_id",
    "mapreduce_task_attempt_id": "mapred_task_id",
    "mapreduce_task_ismap": "mapred_task_is_map",
    "mapreduce_task_partition": "mapred_task_partition",
    "mapreduce_map_input_file": "map_input_file",
    "mapreduce_map_input_start": "map_input_start",
    "mapreduce_map_input_length": "map_input_length",
}


def variables_of(task: TaskSpec, split: Split | None = None) -> dict[str, str]:
    """What Hadoop tells a task about itself."""
    is_map, run = not isinstance(task.work, Reduce), task.attempt.partition("-")[0]
    name = f"{run}_{'m' if is_map else 'r'}_{task.number:06}"
    variables = {
        "mapreduce_job_id": f"job_{run}",
        "mapreduce_task_id": f"task_{name}",
        "mapreduce_task_attempt_id": f"attempt_{name}_{task.attempt.rpartition('-')[2]}",
        "mapreduce_task_ismap": str(is_map).lower(),
        "mapreduce_task_partition": str(task.number),
    }
    if split:
        place = {"file": split.source, "start": split.start, "length": split.end - split.start}
        variables |= {f"mapreduce_map_input_{what}": str(value) for what, value in place.items()}
    return variables | {_OLD_NAMES[name]: value for name, value in variables.items()}


def _shuffled_lines(command: Command, pairs: Pairs) -> memoryview:
    """For a reducer or combiner. Hadoop puts a tab after every key, even one with no value."""
    if pairs.values.type != arrays.BYTES and len(pairs) and not command.of_mrjob:
        rows, members = zip(*values.unmix(pairs.values), strict=True)
        filled = [
            values.constant(b"", len(member)) if member.type == arrays.NONE else member
            for member in members
        ]
        pairs = Pairs(pairs.keys, values.interleave(filled, rows))
    return render_lines(RAW, pairs)


class CommandFunction:
    """Takes pairs or records as lines, and gives what the command prints as pairs."""

    def __init__(self, ctx: TaskContext, command: Command, who: str, emit: Emit) -> None:
        self._command = command
        self._pipe = Pipe(
            ctx, command, who, lambda data: emit(split_lines(data, command.key_fields))
        )

    def add(self, pairs: Pairs) -> None:
        """As a reducer."""
        self._pipe.feed(_shuffled_lines(self._command, pairs))

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        self._pipe.feed(render_lines(RAW, pairs))

    def map_records(self, records: Records) -> None:
        if isinstance(items := records.items, Lines):
            self._pipe.feed(items.data)
        elif items:
            pairs = Pairs(values.constant(None, len(items)), values.encode(items))
            self.map_pairs(records.source, pairs)

    def close(self) -> None:
        self._pipe.close()


def as_fields(pairs: Pairs) -> Pairs:
    """A Python function's pairs as a command will see them, so that they sort by their bytes."""
    return split_lines(render_lines(RAW, pairs), 1)


def field_partitions(keys: Column, fields: int, partitions: int) -> Numbers:
    return hash_partitions(leading_fields(keys, fields), partitions)


class CommandCombiner:
    def __init__(self, ctx: TaskContext, command: Command, key_fields: int, who: str) -> None:
        self._ctx, self._command, self._key_fields, self._who = ctx, command, key_fields, who

    def fold(self, encoded: DictEncoded) -> None:
        return None

    def combine(self, parts: Sequence[DictEncoded]) -> DictEncoded:
        encoded = DictEncoded.merge(parts)
        printed: list[Pairs] = []
        ctx, limit_bytes = self._ctx, self._ctx.limits.batch_bytes
        spare = self._key_fields - 2

        def take(data: bytes) -> None:
            if self._key_fields > 1:
                # The tab that it was given after a key with too few fields is not part of that key.
                data = re.sub(rb"(?m)^((?:[^\t\n]*\t){0,%d}[^\t\n]*)\t$" % spare, rb"\1", data)
            printed.append(split_lines(data, self._key_fields))

        with ctx.context.cleaning():
            pipe = Pipe(ctx, self._command, self._who, take)
            for groups in encoded.to_groups().sorted(descending=False).cut(limit_bytes):
                for pairs in groups.to_pairs(limit_bytes):
                    pipe.feed(_shuffled_lines(self._command, pairs))
            pipe.close()
        if not printed:
            return DictEncoded(encoded.keys[:0], encoded.codes[:0], encoded.values[:0])
        combined = DictEncoded.of(Pairs.concat(printed))
        if not self._command.of_mrjob:
            for key in combined.keys.filter(pc.invert(pc.is_in(combined.keys, encoded.keys)))[:1]:
                message = f"{self._who} must keep its keys, and printed a new one"
                raise TaskError(Failure(message, Place(show(key.as_py())), final=True))
        return combined
