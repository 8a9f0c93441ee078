"""Run a command on blocks of bytes.

One thread serves all three pipes and never blocks on one of them, so nothing that the command does
or leaves undone can deadlock.

Commands as mappers, combiners and reducers.
"""

import fcntl
import os
import re
import select
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow.compute as pc

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.pairs import Emit, Pairs
from mapmill.formats.fields import leading_fields, split_lines
from mapmill.formats.records import Lines, Records
from mapmill.formats.render import render_lines
from mapmill.job.command import Command, paths_in, task_folder, task_variables
from mapmill.job.context import increment
from mapmill.job.scripts import Scripts
from mapmill.keys.hashing import hash_partitions
from mapmill.shuffle.groups import DictEncoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place, shorten, show
from mapmill.spec.formats import MAX_LINE_BYTES, RAW
from mapmill.spec.tasks import Reduce, Split, TaskSpec
from mapmill.spec.units import KB, MB, format_size
from mapmill.task.context import TaskContext
from mapmill.worker.process import describe_exit

_COUNTER = re.compile(rb"^reporter:counter:([^,\n]*),([^\n]*),(-?\d{1,30})\r?\n", re.M)
_TAIL_BYTES, _LONGEST_MESSAGE_BYTES = 2 * KB, 64 * KB
_POLL_MS = 100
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


class Pipe:
    def __init__(
        self, ctx: TaskContext, command: Command, who: str, take: Callable[[bytes], None]
    ) -> None:
        """`take` is given whole lines."""
        self._ctx, self._take = ctx, take
        self._who = f"{who} ({shorten(str(command), 100)})"
        folder = task_folder(command.files)
        variables = task_variables(command.variables, command.of_mrjob)
        path = f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{folder}"
        program = shutil.which(command.words[0], path=path) or ""
        named = (program, *paths_in(command.words))
        ctx.context.used_files |= {os.path.join(folder, each) for each in named}
        self._scripts = Scripts(command)
        try:
            self._process = process = subprocess.Popen(
                self._scripts.words,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env={**os.environ, "PATH": path, **variables},
            )
        except (OSError, ValueError) as error:
            advice = "; a script needs a path such as ./name or --file, a #! line and chmod +x"
            why = getattr(error, "strerror", error)
            raise TaskError(
                Failure(f"{self._who} cannot start: {why}{advice}", final=True)
            ) from None
        ctx.context.cleanups.enter_context(process)
        ctx.context.cleanups.callback(process.kill)
        assert process.stdin and process.stdout and process.stderr
        self._input, self._poll = process.stdin, select.poll()
        self._readers = {
            process.stdout.fileno(): self._output,
            process.stderr.fileno(): self._errors,
        }
        for descriptor in (self._input.fileno(), *self._readers):
            os.set_blocking(descriptor, False)
            with suppress(OSError, AttributeError):  # Larger pipes mean fewer switches.
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, MB)
        for descriptor in self._readers:
            self._poll.register(descriptor, select.POLLIN)
        self._printed, self._said, self._tail = bytearray(), b"", b""

    def _output(self, data: bytes) -> None:
        self._printed += data
        if len(self._printed) >= self._ctx.limits.batch_bytes and b"\n" in data:
            end = self._printed.rindex(b"\n") + 1
            lines, self._printed = self._printed, self._printed[end:]
            self._take(bytes(memoryview(lines)[:end]))
        elif len(self._printed) > MAX_LINE_BYTES:
            message = f"{self._who} printed a line of over {format_size(MAX_LINE_BYTES)}"
            raise TaskError(Failure(message, final=True))

    def _errors(self, data: bytes) -> None:
        data = self._said + data
        end = data.rfind(b"\n") + 1
        end = len(data) if len(data) - end > _LONGEST_MESSAGE_BYTES else end
        lines, self._said = data[:end], data[end:]
        for (group, name, amount), times in Counter(_COUNTER.findall(lines)).items():
            increment((group + b"." + name).decode(errors="replace"), int(amount) * times)
        lines = _COUNTER.sub(b"", lines)
        self._tail = (self._tail + lines)[-_TAIL_BYTES:]
        with suppress(Exception):  # User code may have closed or replaced it.
            sys.stderr.write(lines.decode(errors="backslashreplace"))

    def _listen(self) -> bool:
        """Wait for any pipe, and say whether one was ready."""
        with self._ctx.metrics.user:
            ready = self._poll.poll(_POLL_MS)
        for descriptor, _ in ready:
            if descriptor not in self._readers:
                continue
            if data := os.read(descriptor, MB):
                self._readers[descriptor](data)
            else:
                self._poll.unregister(descriptor)
                del self._readers[descriptor]
        return bool(ready)

    def feed(self, data: bytes | memoryview) -> None:
        """A command may stop reading, as `head` does. Its exit status says if that is wrong."""
        if self._input.closed:
            return
        rest, descriptor = memoryview(data), self._input.fileno()
        self._poll.register(descriptor, select.POLLOUT)
        try:
            while rest:
                if not self._listen() and self._process.poll() is not None:
                    raise BrokenPipeError
                with suppress(BlockingIOError):
                    rest = rest[os.write(descriptor, rest) :]
        except BrokenPipeError:
            self._input.close()
        finally:
            self._poll.unregister(descriptor)

    def close(self) -> None:
        self._input.close()
        ended = False
        # What it has left running may hold its pipes open. One read takes all that a pipe holds.
        while self._readers and not ended:
            ended = self._process.poll() is not None
            self._listen()
        with self._ctx.metrics.user:
            status = self._process.wait()
        self._errors(b"\n" * bool(self._said))
        if path := self._scripts.edited():
            # The next attempt runs the copy.
            raise TaskError(Failure(f"{path} was edited while {self._who} ran"))
        if status:
            tail = self._tail.decode(errors="backslashreplace")
            said = f"The end of its standard error:\n{tail}" if tail else ""
            raise TaskError(Failure(f"{self._who} {describe_exit(status)}", traceback=said))
        if self._printed:
            self._take(bytes(self._printed) + b"\n" * (not self._printed.endswith(b"\n")))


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
