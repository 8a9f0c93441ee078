"""File each pair of the output under the folder that the job's `output_folder` names."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any

from mapmill.columns import values
from mapmill.columns.blocks import Spilled, SpillFile
from mapmill.columns.pairs import Pairs
from mapmill.shuffle.groups import DictEncoded
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import Place, show
from mapmill.spec.manifest import subfolder_problem
from mapmill.spec.tasks import TaskResult, ToOutput
from mapmill.worker.blame import UserErrors
from mapmill.worker.scope import TaskContext
from mapmill.worker.sinks import FileSink


@lru_cache(4096)
def _checked(name: str) -> str:
    folder = name.removesuffix("/") or name
    if problem := subfolder_problem(folder):
        raise BadValue(f"{name!r} cannot be a folder of the output: {problem}")
    return folder


class FolderSink:
    """Sets pairs aside by folder and writes one part at a time, so folders cost no memory."""

    def __init__(
        self, ctx: TaskContext, output: ToOutput, folder_of: Callable[[Any, Any], str]
    ) -> None:
        self._ctx, self._output, self._folder_of = ctx, output, folder_of
        self._spill = SpillFile(ctx.limits.scratch)
        self._blocks: dict[str, list[Spilled]] = {}
        self._buffer: list[Pairs] = []
        self._buffered_bytes = 0

    def add(self, pairs: Pairs) -> None:
        for piece in pairs.cut(self._ctx.limits.batch_bytes):
            folders = values.encode(self._folders(piece))
            self._buffer.append(Pairs(folders, values.from_items([piece.keys, piece.values])))
            self._buffered_bytes += self._buffer[-1].nbytes
            if self._buffered_bytes >= self._ctx.limits.buffer_bytes // 2:
                self._set_aside()

    def _folders(self, pairs: Pairs) -> list[str]:
        folders, key = [], None
        with UserErrors("output_folder", lambda: Place(show(key))):
            for key, value in zip(
                values.decode(pairs.keys), values.decode(pairs.values), strict=True
            ):
                name = self._folder_of(key, value)
                if not isinstance(name, str | os.PathLike):
                    raise BadValue(f"expected a folder's name as a str, got {show(name)}")
                folders.append(_checked(str(name)))
        return folders

    def _set_aside(self) -> None:
        if not self._buffer:
            return
        groups = DictEncoded.of(Pairs.concat(self._buffer)).to_groups()
        self._buffer, self._buffered_bytes = [], 0
        for at, folder in enumerate(values.decode(groups.keys)):
            for piece in groups.slice(at, at + 1).cut(self._ctx.limits.block_bytes):
                self._blocks.setdefault(folder, []).append(self._spill.write([piece.values]))

    def commit(self) -> TaskResult:
        self._set_aside()
        results: list[TaskResult] = []
        with closing(self._spill):
            for folder, blocks in self._blocks.items():
                part = FileSink(self._ctx, self._output, subfolder=folder)
                for block in blocks:
                    part.add(Pairs(*values.fields(self._spill.read(block)[0])))
                results.append(part.commit())
        return TaskResult(
            tuple(file for result in results for file in result.files),
            escaped_cells=sum(result.escaped_cells for result in results),
        )
