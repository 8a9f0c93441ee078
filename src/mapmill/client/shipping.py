"""Pack a job that exists only in this process, such as a notebook's, for workers."""

import io
import os
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import cloudpickle

from mapmill.job.model import Job
from mapmill.spec.errors import UsageError
from mapmill.spec.job import JobCode


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what the job imports, and the classes of `__main__`, which values may be of."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []
        self.imports: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        own = isinstance(value, type) and value.__module__ == "__main__"
        if own and vars(sys.modules["__main__"]).get(value.__name__) is value:
            self.classes.append(cast(type, value))
        if isinstance(value, CodeType):
            self.imports.update(value.co_names)
        elif isinstance(value, ModuleType | FunctionType | type):
            self.imports.add(
                value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
            )
        return super().reducer_override(value)


def ship(job: Job, known_classes: Iterable[type]) -> tuple[JobCode, list[type]]:
    known = list(known_classes)
    try:
        survey = _Pickler(io.BytesIO())
        survey.dump(job)
        classes = list(dict.fromkeys([*known, *survey.classes]))
        pickled = cloudpickle.dumps((job, classes))
    except Exception as error:
        raise UsageError(
            f"the job cannot be sent to workers ({error}): "
            "open files, locks and connections inside the mapper, not outside it"
        ) from error
    imports = tuple(sorted({name.partition(".")[0] for name in survey.imports}))
    return JobCode("", pickled, tuple(map(os.path.abspath, sys.path)), imports), classes
