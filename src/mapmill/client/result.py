"""What a finished run gives back to Python."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mapmill.client.stored import Stored
from mapmill.job.context import Context
from mapmill.job.loader import is_loaded, load, unload
from mapmill.spec.blob import is_s3
from mapmill.spec.errors import BadValue
from mapmill.spec.job import RunSpec
from mapmill.spec.summary import Summary
from mapmill.spec.units import plural


class TemporaryFolder:
    """Removed once nothing refers to it, or when the program ends."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="mapmill-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class Result:
    """A finished run. Without `output=`, its files last as long as this object does."""

    def __init__(
        self,
        path: str,
        stored: Stored,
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
        code, given, pairs = self._spec.code, 0, self._stored.pairs()
        while True:
            # Between two pairs, another job may have been loaded under the same name.
            if code.path and not is_loaded(code):
                unload()
            try:
                pair = next(pairs, None)
            except BadValue:
                # Values are instances of the job's own classes, which only workers have loaded.
                if not code.path or is_loaded(code):
                    raise
                self._load()
                pairs = islice(self._stored.pairs(), given, None)
                continue
            if pair is None:
                return
            given += 1
            yield pair

    def _load(self) -> None:
        spec, self._temporary = self._spec, self._temporary or TemporaryFolder()
        with Context(spec.params, spec.files, spec.arguments).active():
            load(spec.code, self._temporary.path)

    def rejected(self) -> list[dict[str, Any]]:
        """The skipped records, each with its `source`, `line`, `record` and `error`."""
        if not self.summary.rejected_file:
            return []
        return [entry for _, entry in Stored.at(self.summary.rejected_file).pairs()]

    def __repr__(self) -> str:
        return f"<Result: {plural(self.summary.output_pairs, 'pair')} in {self.path}>"
