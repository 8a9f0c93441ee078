"""What `--on` chooses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mapmill.runner.options import Options
from mapmill.spec.job import InputFile, JobCode

if TYPE_CHECKING:
    from mapmill.runner.loop import Executor, Watcher
    from mapmill.spec.manifest import Manifest
    from mapmill.spec.summary import Summary


def run_where_asked(
    code: JobCode,
    inputs: Sequence[str | InputFile],
    options: Options,
    watch: "Watcher | None",
    how_to_resume: str | None,
) -> "tuple[Summary, Manifest]":
    if options.on == "server":
        from mapmill.client.delivery import run_on_server

        return run_on_server(code, inputs, options, watch)
    executor: Executor
    if options.on == "ray":
        from mapmill.executors.ray import RayExecutor

        executor = RayExecutor(options)
    else:
        from mapmill.executors.local import LocalExecutor

        names = [each if isinstance(each, str) else each.blob.location for each in inputs]
        executor = LocalExecutor(options, names)
    # Only now, so that workers load their libraries meanwhile.
    from mapmill.runner.run import Run

    return Run(code, inputs, options, watch, how_to_resume).on(executor)
