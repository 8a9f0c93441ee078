"""What a finished run gives back to Python."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from mapmill.client.stored import OutputReader
from mapmill.job.context import UserContext
from mapmill.job.loader import Imports, load
from mapmill.runner.sources import source_files
from mapmill.spec.blob import is_s3
from mapmill.spec.errors import BadValue
from mapmill.spec.job import RunSpec
from mapmill.spec.summary import Summary
from mapmill.spec.units import plural

_CODE = (".py", ".zip", ".whl")
# Results of one job share its classes, so that their values can be equal.
_imports_by_job: dict[str, Imports] = {}


class TemporaryFolder:
    """Removed once nothing refers to it, or when the program ends."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="mapmill-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@cache
def _scratch() -> TemporaryFolder:
    return TemporaryFolder()


class Result:
    """A finished run. Without `output=`, its files last as long as this object does."""

    def __init__(
        self,
        path: str,
        stored: OutputReader,
        summary: Summary,
        spec: RunSpec,
        classes: list[type],
        temporary: TemporaryFolder | None,
    ) -> None:
        self.path: Path | str = path if is_s3(path) else Path(path)
        self.summary = summary
        self.counters: dict[str, int | float] = summary.counters
        self._stored, self._spec, self._classes, self._temporary = stored, spec, classes, temporary

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        """The output in order: exact from the pairs format, else as its format holds it."""
        # A generator, so that this object and its files last as long as it does.
        yield from self._stored.pairs(self._decode if self._spec.code.path else None)

    @cached_property
    def _imports(self) -> Imports:
        spec = self._spec
        files = source_files(spec.code, []).values() if os.path.exists(spec.code.path) else ()
        edits = [file.stat().st_mtime_ns for file in files if file.suffix in _CODE]
        job = repr((spec.code.path, edits, spec.params, spec.files, spec.arguments))
        return _imports_by_job.setdefault(job, Imports())

    def _decode(self, column: Any) -> list[Any]:
        from mapmill.columns.values import decode, holds_pickles

        if not holds_pickles(column):
            return decode(column)
        with self._imports:
            try:
                return decode(column)
            except BadValue:
                # Values are instances of the job's own classes, which only workers have loaded.
                if self._imports.roots:
                    raise
            with UserContext(self._spec.params, self._spec.files, self._spec.arguments).active():
                load(self._spec.code, _scratch().path)
            return decode(column)

    def rejected(self) -> list[dict[str, Any]]:
        """The skipped records, each with its `source`, `line`, `record` and `error`."""
        if not self.summary.rejected_file:
            return []
        return [entry for _, entry in OutputReader.at(self.summary.rejected_file).pairs()]

    def __repr__(self) -> str:
        return f"<Result: {plural(self.summary.output_pairs, 'pair')} in {self.path}>"
