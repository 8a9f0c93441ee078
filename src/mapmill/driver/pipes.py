"""Copy a pipe to a file, since it can be read only once and a task may need several attempts."""

import sys
from io import BufferedIOBase
from math import inf
from typing import cast

from mapmill.spec.blob import Blob
from mapmill.spec.job import InputFile
from mapmill.spec.units import MB
from mapmill.storage.local import os_errors

# For a header, the rows that show a CSV file's dialect, and one record beyond the limit.
_SPARE_LINES = 32


class PipeCopy:
    """The copy of a pipe: all of it, or under a limit a start that grows until it is enough."""

    def __init__(self, name: str, input_name: str, path: str, limit: int | None) -> None:
        self._name, self._input_name, self._path, self._size = name, input_name, path, 0
        with os_errors("read", name):
            self._stream = cast(
                BufferedIOBase,
                sys.stdin.buffer if name == "-" else open(name, "rb"),  # noqa: SIM115
            )
        self.first = self._copy(inf, inf) if limit is None else self._copy(MB, limit + _SPARE_LINES)
        self._longer: dict[InputFile, InputFile] = {}

    def longer(self, file: InputFile) -> InputFile:
        """About twice as much of the pipe. A plan that is replayed gets the same answers."""
        if file not in self._longer:
            self._longer[file] = self._copy(self._size, inf)
        return self._longer[file]

    def _copy(self, more_bytes: float, more_lines: float) -> InputFile:
        """Append until either amount has been copied, or the pipe ends."""
        end, is_open = self._size + more_bytes, True
        with os_errors(f"copy {self._name} to", self._path), open(self._path, "ab") as file:
            while is_open and self._size < end and more_lines > 0:
                is_open = bool(data := self._stream.read1(MB))
                self._size += file.write(data)
                more_lines -= data.count(b"\n") if more_lines < inf else 0
        if not is_open:
            self.close()
        blob = Blob(self._path, self._size)
        return InputFile(self._name, blob, input_name=self._input_name, partial=is_open)

    def close(self) -> None:
        if self._name != "-":
            self._stream.close()
