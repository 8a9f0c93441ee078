"""What a finished run gives back to Python."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mapmill.client.stored import Stored
from mapmill.job.loader import MODULE_NAME, load
from mapmill.spec.blob import is_s3
from mapmill.spec.errors import BadValue
from mapmill.spec.job import JobCode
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
        code: JobCode,
        classes: list[type],
        temporary: TemporaryFolder | None,
    ) -> None:
        self.path: Path | str = path if is_s3(path) else Path(path)
        self.summary = summary
        self.counters: dict[str, int | float] = summary.counters
        self._stored, self._code, self._classes, self._temporary = stored, code, classes, temporary

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        """The output in order: exact from the pairs format, else as its format holds it."""
        given = 0
        try:
            for given, pair in enumerate(self._stored.pairs(), 1):  # noqa: B007
                yield pair
        except BadValue:
            # Values are instances of the job's own classes, and so far only workers loaded it.
            loaded = getattr(sys.modules.get(MODULE_NAME), "__file__", None)
            if not self._code.path or loaded == self._code.path:
                raise
            self._temporary = self._temporary or TemporaryFolder()
            load(self._code, self._temporary.path)
            yield from islice(self._stored.pairs(), given, None)

    def rejected(self) -> list[dict[str, Any]]:
        """The skipped records, each with its `source`, `line`, `record` and `error`."""
        if not self.summary.rejected_file:
            return []
        return [entry for _, entry in Stored.at(self.summary.rejected_file).pairs()]

    def __repr__(self) -> str:
        return f"<Result: {plural(self.summary.output_pairs, 'pair')} in {self.path}>"
