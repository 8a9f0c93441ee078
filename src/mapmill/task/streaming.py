"""Runs Hadoop Streaming commands as mappers, combiners and reducers.

The rest of the task reaches commands and mrjob steps through `StepAdapter`.
"""

import fcntl
import os
import re
import select
import shutil
import subprocess
import sys
import termios
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow.compute as pc

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.pairs import Pairs
from mapmill.formats.lines import leading_fields, split_lines
from mapmill.formats.records import Lines, Records
from mapmill.formats.render import render_lines
from mapmill.job.adapters.command import Command, paths_in, task_folder, task_variables
from mapmill.job.adapters.scripts import Scripts
from mapmill.job.context import increment
from mapmill.job.model import Step, adapter_of, streams
from mapmill.keys.hashing import hash_partitions
from mapmill.shuffle.groups import DictEncoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place, shorten, show
from mapmill.spec.formats import MAX_LINE_BYTES, RAW
from mapmill.spec.tasks import Reduce, Split, TaskSpec
from mapmill.spec.units import KB, MB, format_size
from mapmill.task.context import PairBuffer, PairConsumer, TaskContext
from mapmill.task.groups import in_lists
from mapmill.task.progress import COMBINER, REDUCER
from mapmill.worker.process import describe_exit

_COUNTER = re.compile(rb"^reporter:counter:([^,\n]*),([^\n]*),(-?\d{1,30})\r?\n", re.M)
_TAIL_BYTES, _LONGEST_MESSAGE_BYTES = 2 * KB, 64 * KB
_POLL_MS = 100
# A command that prints more than this at once is too fast to need its lines counted.
_SLOW_OUTPUT_BYTES = 16 * KB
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


class StepAdapter:
    """What a step's commands or mrjob methods change in a task. Python functions change nothing."""

    def __init__(self, ctx: TaskContext, step: Step) -> None:
        self._ctx = ctx
        self._mapper, self._combiner, self._reducer = (
            function if isinstance(function, Command) else None
            for function in (step.mapper, step.combiner, step.reducer)
        )
        # Whether the mapper takes whole blocks of lines, not split into records.
        self.maps_blocks = self._mapper is not None
        # What `sort_values=True` sorts by.
        self.value_key = _bytes_or_empty if self._reducer else None
        # Converts keys as they are written to a shuffle file, if they need it.
        self._sort_keys = adapter_of(step.reducer).sort_keys
        self.final_keys = self._convert_keys if self._sort_keys else None
        # The output's format if this step is the last. Lines of bytes are written unchanged.
        format, last = ctx.run.output_format, step.mapper if step.reducer is None else step.reducer
        self.output_format = RAW if format == "text" and streams(last) else format

    def start_mapper(self, who: str, output: PairConsumer) -> "CommandMapper | None":
        return CommandMapper(self._ctx, self._mapper, who, output) if self._mapper else None

    def start_reducer(self, who: str, output: PairConsumer) -> "CommandReducer | None":
        return CommandReducer(self._ctx, self._reducer, who, output) if self._reducer else None

    def combiner(self, who: str) -> "CommandCombiner | None":
        fields = self._mapper.key_fields if self._mapper else 1
        return CommandCombiner(self._ctx, self._combiner, fields, who) if self._combiner else None

    def before_shuffle(self, pairs: Pairs) -> Pairs:
        """A Python mapper's pairs become a command's fields, so that they sort by their bytes."""
        if self._reducer and not self._mapper:
            return split_lines(render_lines(RAW, pairs), 1)
        return pairs

    def partition(self, partitions: int, keys: Column) -> Numbers:
        assert self._mapper and self._mapper.partition_fields
        return hash_partitions(leading_fields(keys, self._mapper.partition_fields), partitions)

    def _convert_keys(self, keys: Column) -> Column:
        assert self._sort_keys
        texts = map(self._sort_keys, in_lists(keys))
        return values.concat(list(map(arrays.from_strings, texts)))


def _bytes_or_empty(value: bytes | None) -> bytes:
    return value or b""


@dataclass
class _LineParser:
    """Splits the whole lines that a command has printed into pairs."""

    output: PairConsumer
    key_fields: int

    def add_lines(self, data: bytes) -> None:
        self.output.add(split_lines(data, self.key_fields))


class _CombinedLineParser(_LineParser):
    def add_lines(self, data: bytes) -> None:
        if self.key_fields > 1:
            # The tab that it was given after a key with too few fields is not part of that key.
            short_key = rb"(?m)^((?:[^\t\n]*\t){0,%d}[^\t\n]*)\t$" % (self.key_fields - 2)
            data = re.sub(short_key, rb"\1", data)
        super().add_lines(data)


class _InputProgress:
    """Estimates how many of its lines a command has finished.

    One that reads more has finished what it had. Between reads, each line it prints counts as one.
    """

    def __init__(self) -> None:
        self.lines = self.bytes = self.written_bytes = self.printed_lines = 0
        self._read = self._read_before = self._finished = self._looked_s = 0.0

    def newly_finished(self, pipe: int | None) -> float:
        if not self.bytes or (now_s := time.monotonic()) - self._looked_s < _POLL_MS / 2000:
            return 0
        self._looked_s = now_s
        unread = b"" if pipe is None else fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))
        read_bytes = self.written_bytes - int.from_bytes(unread, sys.byteorder)
        if (read := self.lines * read_bytes / self.bytes) > self._read:
            self._read_before, self._read = self._read, read
        finished = max(self._read_before, self._finished + self.printed_lines)
        new = max(min(finished, self._read - 1) - self._finished, 0)
        self._finished, self.printed_lines = self._finished + new, 0
        return new


class Pipe:
    """A running command, with pipes to its standard input, output and error.

    One thread serves all three and never blocks on one of them, so no command can deadlock it.
    """

    def __init__(self, ctx: TaskContext, command: Command, who: str, parser: _LineParser) -> None:
        self._ctx, self._parser = ctx, parser
        self._who = f"{who} ({shorten(str(command), 100)})"
        folder = task_folder(command.files)
        variables = task_variables(command.variables, command.of_mrjob)
        path = f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{folder}"
        program = shutil.which(command.words[0], path=path) or ""
        named = (program, *paths_in(command.words))
        ctx.user.used_files |= {os.path.join(folder, each) for each in named}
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
        ctx.user.cleanups.enter_context(process)
        ctx.user.cleanups.callback(process.kill)
        assert process.stdin and process.stdout and process.stderr
        self._input, self._poll = process.stdin, select.poll()
        self._progress = _InputProgress()
        # A reading end of its input, once we have closed the writing end.
        self._unread: int | None = None
        self._readers = {
            process.stdout.fileno(): self._read_stdout,
            process.stderr.fileno(): self._read_stderr,
        }
        for descriptor in (self._input.fileno(), *self._readers):
            os.set_blocking(descriptor, False)
            with suppress(OSError, AttributeError):  # Larger pipes mean fewer switches.
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, MB)
        for descriptor in self._readers:
            self._poll.register(descriptor, select.POLLIN)
        self._printed, self._partial_stderr, self._tail = bytearray(), b"", b""

    def _read_stdout(self, data: bytes) -> None:
        self._printed += data
        if len(data) < _SLOW_OUTPUT_BYTES:
            self._progress.printed_lines += data.count(b"\n")
        if len(self._printed) >= self._ctx.limits.batch_bytes and b"\n" in data:
            end = self._printed.rindex(b"\n") + 1
            lines, self._printed = self._printed, self._printed[end:]
            self._parser.add_lines(bytes(memoryview(lines)[:end]))
        elif len(self._printed) > MAX_LINE_BYTES:
            message = f"{self._who} printed a line of over {format_size(MAX_LINE_BYTES)}"
            raise TaskError(Failure(message, final=True))

    def _read_stderr(self, data: bytes) -> None:
        data = self._partial_stderr + data
        end = data.rfind(b"\n") + 1
        end = len(data) if len(data) - end > _LONGEST_MESSAGE_BYTES else end
        lines, self._partial_stderr = data[:end], data[end:]
        for (group, name, amount), times in Counter(_COUNTER.findall(lines)).items():
            increment((group + b"." + name).decode(errors="replace"), int(amount) * times)
        lines = _COUNTER.sub(b"", lines)
        self._tail = (self._tail + lines)[-_TAIL_BYTES:]
        with suppress(Exception):  # User code may have closed or replaced it.
            sys.stderr.write(lines.decode(errors="backslashreplace"))

    def _poll_pipes(self) -> bool:
        """Wait for any pipe, read what is there, and return whether one was ready."""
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
        pipe = self._unread if self._input.closed else self._input.fileno()
        self._ctx.progress.active.add(self._progress.newly_finished(pipe))
        return bool(ready)

    def feed(self, data: bytes | memoryview, lines: int) -> None:
        """A command may stop reading, as `head` does. Its exit status says if that is wrong."""
        if self._input.closed:
            return
        rest, descriptor = memoryview(data), self._input.fileno()
        self._progress.lines += lines
        self._progress.bytes += len(rest)
        self._poll.register(descriptor, select.POLLOUT)
        try:
            while rest:
                if not self._poll_pipes() and self._process.poll() is not None:
                    raise BrokenPipeError
                with suppress(BlockingIOError):
                    rest = rest[(size := os.write(descriptor, rest)) :]
                    self._progress.written_bytes += size
        except BrokenPipeError:
            self._input.close()
        finally:
            self._poll.unregister(descriptor)

    def close(self) -> None:
        with suppress(OSError, ValueError):  # Only Linux can open a pipe's other end.
            pipe = f"/proc/self/fd/{self._input.fileno()}"
            self._unread = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
            self._ctx.user.cleanups.callback(os.close, self._unread)
        self._input.close()
        ended = False
        # Its child processes may hold its pipes open. One read takes all that a pipe holds.
        while self._readers and not ended:
            ended = self._process.poll() is not None
            self._poll_pipes()
        with self._ctx.metrics.user:
            status = self._process.wait()
        self._read_stderr(b"\n" * bool(self._partial_stderr))
        if path := self._scripts.edited():
            # The next attempt runs the copy.
            raise TaskError(Failure(f"{path} was edited while {self._who} ran"))
        if status:
            tail = self._tail.decode(errors="backslashreplace")
            details = f"The end of its standard error:\n{tail}" if tail else ""
            raise TaskError(Failure(f"{self._who} {describe_exit(status)}", traceback=details))
        if self._printed:
            self._parser.add_lines(
                bytes(self._printed) + b"\n" * (not self._printed.endswith(b"\n"))
            )


def variables_of(task: TaskSpec, split: Split | None = None) -> dict[str, str]:
    """The environment variables with which Hadoop describes a task."""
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


class CommandMapper:
    """A command as a mapper: it is fed lines, and what it prints becomes pairs."""

    def __init__(self, ctx: TaskContext, command: Command, who: str, output: PairConsumer) -> None:
        self._pipe = Pipe(ctx, command, who, _LineParser(output, command.key_fields))

    def map_pairs(self, source: str, pairs: Pairs) -> None:
        self._pipe.feed(render_lines(RAW, pairs), len(pairs))

    def map_records(self, records: Records, origin: object) -> None:
        if isinstance(items := records.items, Lines):
            self._pipe.feed(items.data, len(items))
        elif items:
            pairs = Pairs(values.constant(None, len(items)), values.encode(items))
            self.map_pairs(records.source, pairs)

    def close(self) -> None:
        self._pipe.close()


class CommandReducer:
    """A command as a reducer: it is fed a line for each value, in the order of the keys."""

    def __init__(self, ctx: TaskContext, command: Command, who: str, output: PairConsumer) -> None:
        self._command, self._progress = command, ctx.progress
        self._pipe = Pipe(ctx, command, who, _LineParser(output, command.key_fields))
        self._meter = ctx.progress.meter(who, REDUCER)
        self._meter.holds_items = True

    def add(self, pairs: Pairs) -> None:
        with self._progress.running(self._meter, len(pairs)):
            self._pipe.feed(_shuffled_lines(self._command, pairs), len(pairs))

    def close(self) -> None:
        with self._progress.running(self._meter, 0):
            self._pipe.close()
        self._meter.done = self._meter.given


class CommandCombiner:
    """A command as a combiner. It is started once for each buffer of pairs."""

    def __init__(self, ctx: TaskContext, command: Command, key_fields: int, who: str) -> None:
        self._ctx, self._command, self._key_fields, self._who = ctx, command, key_fields, who
        self._meter = ctx.progress.meter(who, COMBINER)

    def fold(self, encoded: DictEncoded) -> None:
        return None

    def combine(self, parts: Sequence[DictEncoded]) -> DictEncoded:
        encoded = DictEncoded.merge(parts)
        printed = PairBuffer()
        ctx, limit_bytes = self._ctx, self._ctx.limits.batch_bytes
        with ctx.user.cleaning(), ctx.progress.running(self._meter, len(encoded.codes)):
            pipe = Pipe(
                ctx, self._command, self._who, _CombinedLineParser(printed, self._key_fields)
            )
            for groups in encoded.to_groups().sorted(descending=False).split(limit_bytes):
                for pairs in groups.to_pairs(limit_bytes):
                    pipe.feed(_shuffled_lines(self._command, pairs), len(pairs))
            pipe.close()
        if not printed:
            return DictEncoded(encoded.keys[:0], encoded.codes[:0], encoded.values[:0])
        combined = DictEncoded.of(Pairs.concat(printed))
        if not self._command.of_mrjob:
            for key in combined.keys.filter(pc.invert(pc.is_in(combined.keys, encoded.keys)))[:1]:
                message = f"{self._who} must keep its keys, and printed a new one"
                raise TaskError(Failure(message, Place(show(key.as_py())), final=True))
        return combined
