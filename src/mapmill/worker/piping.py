"""Run a command on blocks of bytes.

One thread serves all three pipes and never blocks on one of them, so nothing that the command does
or leaves undone can deadlock.
"""

import fcntl
import os
import re
import select
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from mapmill.job.command import Command, paths_in, task_folder, task_variables
from mapmill.job.context import increment
from mapmill.job.scripts import Scripts
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, shorten
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.units import KB, MB, format_size
from mapmill.supervisor.process import describe_exit
from mapmill.worker.scope import TaskContext

_COUNTER = re.compile(rb"^reporter:counter:([^,\n]*),([^\n]*),(-?\d{1,30})\r?\n", re.M)
_TAIL_BYTES, _LONGEST_MESSAGE_BYTES = 2 * KB, 64 * KB
_POLL_MS = 100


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
