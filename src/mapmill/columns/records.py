"""Records: dicts and dataclass instances with the same names in the same order.

Their column is a struct with one field, which holds each record's values as a tuple. That field's
name is a JSON object with the records' names and, unless they are dicts, their class.
"""

import copyreg
import pickle
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any

import msgspec

# Both limit the schema, which every block repeats.
_MAX_NAMES, _MAX_NAME_LENGTH = 32, 128
# With any of these, pickle may do more than copy `__dict__`, or a copy's end may be seen.
_HOOKS = frozenset(
    f"__{name}__"
    for name in (
        *("reduce", "reduce_ex", "getstate", "setstate", "getnewargs", "getnewargs_ex"),
        *("new", "del", "slots", "getattr", "getattribute", "class"),
    )
)


class Header(msgspec.Struct, frozen=True, omit_defaults=True):
    """What all records of a column share. A dict has no `module` or `qualname`."""

    names: tuple[str, ...]
    module: str = ""
    qualname: str = ""

    @property
    def pickled_class(self) -> bytes:
        """Protocol 4, GLOBAL and STOP: the class is found as it is for any pickle."""
        return b"\x80\x04c" + f"{self.module}\n{self.qualname}\n.".encode()


@lru_cache(256)
def parse_header(text: str) -> Header:
    return msgspec.json.decode(text, type=Header)


def header_text(kind: type, names: tuple[str, ...]) -> str:
    header = Header(names) if kind is dict else Header(names, kind.__module__, kind.__qualname__)
    return msgspec.json.encode(header).decode()


def is_plain_dataclass(kind: type) -> bool:
    """Whether a pickle of an instance is the name of its class and its `__dict__`, and no more."""
    if type(kind) is not type or kind in copyreg.dispatch_table:
        return False
    members = [vars(base) for base in kind.__mro__[:-1]]
    if not any("__dataclass_fields__" in each for each in members):
        return False
    if not all(map(_HOOKS.isdisjoint, members)):
        return False
    if any(isinstance(each.get("__dict__"), property) for each in members):
        return False
    try:
        return bool(pickle.dumps(kind, 5))
    except Exception:  # It cannot be imported by its name.
        return False


@dataclass(slots=True)
class Record:
    """A record frozen as its names and values. Inside a pickle it stands for that record."""

    kind: type
    names: tuple[str, ...]
    items: tuple[Any, ...]

    @staticmethod
    def of(value: Any) -> "Record | None":
        kind = type(value)
        if kind is not dict and not is_plain_dataclass(kind):
            return None
        state = value if kind is dict else value.__dict__
        if type(state) is not dict or not 0 < len(state) <= _MAX_NAMES:
            return None
        for name in state:
            if type(name) is not str or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
                return None
        return Record(kind, tuple(state), tuple(state.values()))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = dict(zip(self.names, self.items, strict=True))
        return (dict, (state,)) if self.kind is dict else (object.__new__, (self.kind,), state)


def instances_of(kind: type, states: list[dict[str, Any]]) -> list[Any]:
    """Instances of a plain dataclass, made as pickle makes them: without `__init__`."""
    instances: list[Any] = list(map(object.__new__, repeat(kind, len(states))))
    deque(map(dict.update, map(vars, instances), states), 0)
    return instances
