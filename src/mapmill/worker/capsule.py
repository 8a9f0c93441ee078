"""Keep the call at which user code failed, so that `mr debug` can make it again.

A capsule is a series of pickles: the call, the side steps, and then a key's values in lists.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.spec.tasks import WrittenFile
from mapmill.spec.units import MB
from mapmill.storage.outbox import AttemptFiles

MAX_VALUE_BYTES = 256 * MB
# The key and the record, or the key and its values in pieces, as they were before the call.
Recall = Callable[[], tuple[Any, Any]]


@dataclass(frozen=True)
class FailedCall:
    step: int
    role: str
    recall: Recall


def write_failure_snapshot(
    failed_call: FailedCall, sides: object, attempt_files: AttemptFiles
) -> WrittenFile:
    (key, given), file = failed_call.recall(), attempt_files.create("capsule")
    is_mapper = failed_call.role == "mapper"
    file.write(
        values.dumps((failed_call.step, failed_call.role, key, given if is_mapper else None))
    )
    file.write(values.dumps(sides))
    pieces: Iterable[Column] = () if is_mapper else given
    start = file.size
    for piece in pieces:
        if file.size - start < MAX_VALUE_BYTES:
            file.write(values.dumps(values.decode(piece)))
    return file.commit()


def _rest(file: BinaryIO) -> Iterator[Any]:
    while file.peek(1):  # type: ignore[attr-defined]
        yield pickle.load(file)


def read_failure_snapshot(file: BinaryIO) -> tuple[int, str, Any, Any, dict[str, Any]]:
    """The step's number, the role, the key, the record or the values, and the side steps."""
    (step, role, key, record), sides = pickle.load(file), pickle.load(file)
    given = record if role == "mapper" else list(chain.from_iterable(_rest(file)))
    return step, role, key, given, sides
