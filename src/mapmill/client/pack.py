"""Pack a job that exists only in this process, such as a notebook's, for workers."""

import dis
import hashlib
import io
import linecache
import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from mapmill.job.importing import own_file
from mapmill.job.loader import JobFileWithFormat
from mapmill.job.model import Job
from mapmill.spec import pickling
from mapmill.spec.errors import UsageError
from mapmill.spec.failure import shorten
from mapmill.spec.job import JobCode
from mapmill.storage.snapshot import is_own

_MEANING_OF_CODE = (
    "co_code",
    "co_consts",
    "co_names",
    "co_varnames",
    "co_freevars",
    "co_exceptiontable",
)


class _ClassFinder(pickling.Pickler):
    """Finds the job's classes and functions from `__main__`, and the user's modules it needs."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.classes: list[type] = []
        self.functions: list[Any] = []
        self.modules: dict[str, str] = {}
        self.lines: dict[str, dict[int, str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (ModuleType, FunctionType, type, pickling.CACHED_FUNCTION)):
            self._note(value.__name__ if isinstance(value, ModuleType) else value.__module__ or "")
        named = isinstance(value, (FunctionType, type, pickling.CACHED_FUNCTION))
        own = named and value.__module__ == "__main__"
        if own and vars(sys.modules["__main__"]).get(getattr(value, "__name__", "")) is value:
            found: list[Any] = self.classes if isinstance(value, type) else self.functions
            found.append(value)
        if isinstance(value, CodeType):
            self._note_imports(value)
            self._note_lines(value)
        return super().reducer_override(value)

    def _note_lines(self, code: CodeType) -> None:
        """Only the lines that can run are sent, and no other part of the script or notebook."""
        # Generated code, such as a dataclass's, has this name.
        if is_own(path := code.co_filename) and path != "<string>":
            numbers = {line for _, _, line in code.co_lines() if line}
            texts = {line: shorten(linecache.getline(path, line).strip()) for line in numbers}
            self.lines.setdefault(path, {}).update(texts)

    def _note_imports(self, code: CodeType) -> None:
        """A function may import a module that this process has never loaded."""
        names = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
        if {"import_module", "__import__"}.intersection(code.co_names):
            names += [each for each in code.co_consts if isinstance(each, str)]
        for name in filter(str.isidentifier, {each.partition(".")[0] for each in names}):
            if spec := PathFinder.find_spec(name):
                path = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
                if is_own(f"{path}/") and name not in sys.stdlib_module_names:
                    self.modules.setdefault(name, os.path.dirname(os.path.abspath(path)))

    def _note(self, name: str) -> None:
        if name != "__main__" and (path := own_file(sys.modules.get(name))):
            depth = name.count(".") + path.endswith("/__init__.py")
            self.modules[name.partition(".")[0]] = str(Path(path).parents[depth])


class _Digester(pickling.Pickler):
    """Hashes a job to the same digest in every process, which a plain pickle would not give."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)

    def digest(self, value: object) -> str:
        self.dump(value)
        return hashlib.sha256(self._file.getbuffer()).hexdigest()

    def reducer_override(self, value: Any) -> Any:
        if pickling.is_dispatcher(value) and not pickling.has_importable_name(value):
            # Its closure also records how many abstract classes this process has registered.
            return object, (), dict(value.registry)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return 0 if value in _DYNAMIC_CLASS_TRACKER_BY_ID else None
        if kind is set or kind is frozenset:
            plain = (str, bytes, int)
            return sorted(
                repr(each) if type(each) in plain else _Digester().digest(each) for each in value
            )
        if kind is CodeType:
            return [getattr(value, name) for name in _MEANING_OF_CODE]
        return None


def pack_job(
    job: Job | JobFileWithFormat, known_classes: Iterable[type], resumable: bool
) -> tuple[JobCode, list[type]]:
    """Pickle a job. Also return the classes from `__main__` that its values may have."""
    try:
        finder = _ClassFinder()
        finder.dump(job)
        digest = _Digester().digest(job) if resumable else ""
        classes = list(dict.fromkeys([*known_classes, *finder.classes]))
        pickled = pickling.dumps((job, [*classes, *finder.functions], finder.lines))
    except Exception as error:
        raise UsageError(
            f"the job cannot be sent to workers ({error}): "
            "open files, locks and connections inside the mapper, not outside it"
        ) from error
    paths, modules = tuple(map(os.path.abspath, sys.path)), tuple(finder.modules.items())
    script = own_file(sys.modules.get("__main__")) or ""
    return JobCode("", pickled, paths, digest, modules, script), classes
