"""Lets the children of `spawn` and `forkserver` pools import the job, as its worker has it.

multiprocessing sends each new child some data to prepare itself with, before any function. An
entry is added there whose unpickling sets the child up. The job itself is imported only if needed.
"""

import pickle
import sys
from functools import cache
from typing import Any

from mapmill.job import importing, loader
from mapmill.job.context import UserContext, current
from mapmill.storage.snapshot import Snapshot

# The child has no sys.path yet, and may need ours to find Mapmill.
_BOOT = "import sys; sys.path[:] = path; from mapmill.job.spawning import set_up; set_up(state)"
# A child's context lasts as long as the child.
_entered: list[object] = []


class _SetUp:
    def __reduce__(self) -> tuple[Any, ...]:
        context = current()
        given = dict(context.params), dict(context.files), context.arguments, context.scratch
        state = pickle.dumps((given, importing.renamed, loader.pickled_script))
        return exec, (_BOOT, {"path": sys.path, "state": state})


def set_up(state: bytes) -> None:
    given, renamed, pickled_script = pickle.loads(state)
    context = UserContext(*given)
    _entered.append(active := context.active())
    active.__enter__()
    importing.install(Snapshot(context.scratch) if context.scratch else None)
    importing.renamed.update(renamed)
    support_spawning()
    if pickled_script:
        loader.unpickle(pickled_script)


@cache
def support_spawning() -> None:
    """Children that are started outside a task are left as they are."""
    from multiprocessing import spawn

    plain = spawn.get_preparation_data

    def with_job(name: str) -> dict[str, Any]:
        return plain(name) | ({"mapmill": _SetUp()} if current().scratch else {})

    spawn.get_preparation_data = with_job
