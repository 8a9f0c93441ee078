"""`Result`, which `mr.run` and `mr.test` return."""

import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mapmill.client.output_reader import OutputReader
from mapmill.driver.code_bundle import source_files
from mapmill.driver.options import Options
from mapmill.job.context import UserContext
from mapmill.job.loader import Imports, load
from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import BadValue, TaskError, UsageError
from mapmill.spec.job import JobCode
from mapmill.spec.manifest import Manifest, choose_an_output
from mapmill.spec.summary import Summary
from mapmill.spec.units import plural
from mapmill.storage.routing import normalize

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

T = TypeVar("T")
_CODE = (".py", ".zip", ".whl")
# Results of one job share its classes, so that their values can be equal.
_imports_by_job: dict[str, Imports] = {}


class TemporaryFolder:
    """A folder that is removed once nothing refers to it, or when the program ends."""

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
        options: Options,
        manifest: Manifest,
        summary: Summary,
        code: JobCode,
        classes: list[type],
        temporary: TemporaryFolder | None,
    ) -> None:
        path = normalize(options.output or "")
        self.path: Path | str = path if is_s3(path) else Path(path)
        self.summary = summary
        self.counters: dict[str, int | float] = summary.counters
        self._spec, self._classes, self._temporary = options.run_spec(code), classes, temporary
        self._options, self._manifest = options, manifest

    @property
    def _stored(self) -> OutputReader:
        path, manifest = str(self.path), self._manifest
        if manifest.outputs:
            raise choose_an_output("this result", (f"result[{n!r}]" for n in manifest.outputs))
        stored = OutputReader.of_folder(path, manifest)
        if self._options.single:
            return replace(stored, blobs=[Blob(path, sum(part.size for part in manifest.parts))])
        return stored

    def __getitem__(self, name: str) -> "Result":
        """One of the job's `outputs`."""
        if name not in self._manifest.outputs:
            known = ", ".join(self._manifest.outputs) or "none"
            raise KeyError(f"this result has no output named {name!r} (known: {known})")
        # Not `replace`, which would take a name such as "a.csv" for a single file's.
        options = copy.copy(self._options)
        options.output = f"{self.path}/{name}"
        return Result(
            options,
            self._manifest.output(name),
            self.summary.of_output(name),
            self._spec.code,
            self._classes,
            self._temporary,
        )

    # Or Python would iterate by calling `__getitem__` with 0, 1 and so on.
    __iter__ = None

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        """Yield the output's pairs in order. Only the pairs format keeps every type exactly."""
        # A generator, so that iterating keeps this object and its temporary files alive.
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

        return (
            self._with_classes(lambda: decode(column)) if holds_pickles(column) else decode(column)
        )

    def _with_classes(self, unpickle: Callable[[], T]) -> T:
        if not self._spec.code.path:
            return unpickle()
        with self._imports:
            try:
                return unpickle()
            except (BadValue, TaskError):
                # Values are instances of the job's own classes, which only workers have loaded.
                if self._imports.roots:
                    raise
            with UserContext(self._spec.params, self._spec.files, self._spec.arguments).active():
                load(self._spec.code, _scratch().path)
            return unpickle()

    def _tabulated(self, build: Callable[[], T]) -> T:
        try:
            return self._with_classes(build)
        except TaskError as error:
            problem = error.failure.render().replace("; --output-format pairs can", "")
            raise UsageError(
                f"this result is no table, so read it with pairs(): {problem}"
            ) from None

    def to_arrow(self) -> "pa.Table":
        """The output as an Arrow table, with the columns that a Parquet output would have."""
        import pyarrow as pa

        from mapmill.client.result_table import InMemory, table_of

        def build() -> pa.Table:
            schema, batches = table_of(self._stored, InMemory())
            return pa.Table.from_batches(batches, schema)

        return self._tabulated(build)

    def to_pandas(self) -> "pd.DataFrame":
        """The table of `to_arrow` as a DataFrame. Integers beside nulls stay integers."""
        from mapmill.client.result_table import data_frame

        return data_frame(self.to_arrow())

    @cached_property
    def _stream_folder(self) -> TemporaryFolder:
        """The table in a file, since a consumer may ask again, and reads on threads of its own."""
        import pyarrow as pa

        from mapmill.client.result_table import table_of
        from mapmill.columns.blocks import SpillFile

        def write() -> None:
            with closing(SpillFile(folder.path)) as spill:
                schema, batches = table_of(self._stored, spill)
                with pa.ipc.new_stream(f"{folder.path}/table", schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)

        folder = TemporaryFolder()
        self._tabulated(write)
        return folder

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The table of `to_arrow`, a batch at a time, for Polars, DuckDB and the like."""
        import pyarrow as pa

        file = pa.OSFile(f"{self._stream_folder.path}/table")
        return pa.ipc.open_stream(file).__arrow_c_stream__(requested_schema)

    def rejected(self) -> list[dict[str, Any]]:
        """The skipped records, each with its `source`, `line`, `record` and `error`."""
        if not self.summary.rejected_file:
            return []
        return [entry for _, entry in OutputReader.at(self.summary.rejected_file).pairs()]

    def __repr__(self) -> str:
        return f"<Result: {plural(self.summary.output_pairs, 'pair')} in {self.path}>"
