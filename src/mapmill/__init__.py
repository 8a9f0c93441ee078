"""MapReduce for people who write Python. Importing this loads no heavy library."""

from typing import TYPE_CHECKING, Any

from mapmill.job.adapters.command import command
from mapmill.job.builtins import count, distinct, max, mean, min, sum, top
from mapmill.job.context import file, increment, param, side
from mapmill.job.model import Job, Loop, Step, batch
from mapmill.job.per_worker import once, worker_index
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.version import VERSION as __version__

if TYPE_CHECKING:
    from mapmill.client.api import run, test
    from mapmill.client.given import records
    from mapmill.client.result import Result
    from mapmill.client.server import Client
else:

    def __getattr__(name: str) -> Any:
        # Every worker imports this module and none of them needs the runner.
        if name in ("Result", "run", "test"):
            from mapmill.client import api

            return getattr(api, name)
        if name == "records":
            from mapmill.client.given import records

            return records
        if name == "Client":
            from mapmill.client.server import Client

            return Client
        raise AttributeError(f"module 'mapmill' has no attribute {name!r}")


__all__ = [
    "Client",
    "Job",
    "JobFailed",
    "Loop",
    "Result",
    "Step",
    "UsageError",
    "__version__",
    "batch",
    "command",
    "count",
    "distinct",
    "file",
    "increment",
    "max",
    "mean",
    "min",
    "once",
    "param",
    "records",
    "run",
    "side",
    "sum",
    "test",
    "top",
    "worker_index",
]
