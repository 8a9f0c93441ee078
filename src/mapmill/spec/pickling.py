"""Pickle what no worker could import by name: cloudpickle, and the wrappers of `functools`.

A cache travels empty, with its settings.
"""

import functools
import io
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

_NO_FILE = "<dynamic-code>"
CACHED_FUNCTION = type(functools.cache(len))
_DISPATCHING_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def is_dispatcher(value: Any) -> bool:
    """Whether `functools.singledispatch` made it."""
    return type(value) is FunctionType and value.__code__ is _DISPATCHING_CODE


def has_importable_name(value: Any) -> bool:
    module = getattr(value, "__module__", None) or "__main__"
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    if any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    found: object = sys.modules.get(module)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


# Stored values may refer to this by its module and name.
def cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also takes cached functions, cached properties and single-dispatch functions by value."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CACHED_FUNCTION and not has_importable_name(value):
            settings, state = value.cache_parameters(), dict(vars(value))
            del state["cache_parameters"]
            return cached, (value.__wrapped__, settings["maxsize"], settings["typed"]), state
        if kind is functools.cached_property:
            # Python 3.11 gives each a lock.
            state = {name: item for name, item in vars(value).items() if name != "lock"}
            return kind, (value.func,), state
        if kind is CodeType:
            # cloudpickle 3.1.3 drops the file's name, which tracebacks and the inliner need.
            make, parts = self.dispatch_table[kind](value)
            return make, tuple(value.co_filename if each == _NO_FILE else each for each in parts)
        if kind is WeakKeyDictionary:  # A dispatcher's cache is one.
            return kind, (), None, None, iter(list(value.items()))
        if is_dispatcher(value):
            # It may hold types that have no pickle.
            value._clear_cache()
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    Pickler(file, 5).dump(value)
    return file.getvalue()
