"""Run a job where `--on` says, or on a given executor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mapmill.driver.options import Options
from mapmill.spec.errors import UsageError
from mapmill.spec.job import InputFile, JobCode

if TYPE_CHECKING:
    from mapmill.driver.driver import Executor, ProgressListener
    from mapmill.driver.run import HowToResume
    from mapmill.executors.remote import Coordinator
    from mapmill.spec.manifest import Manifest
    from mapmill.spec.summary import Summary


def _executor(inputs: Sequence[str | InputFile], options: Options, last: bool) -> "Executor":
    if options.on == "ray":
        from mapmill.executors.ray import RayExecutor

        return RayExecutor(options, last)
    from mapmill.executors.local import LocalExecutor

    return LocalExecutor(options, [e if isinstance(e, str) else e.blob.location for e in inputs])


def launch(
    code: JobCode,
    inputs: Sequence[str | InputFile],
    options: Options,
    watch: "ProgressListener | None",
    how_to_resume: "HowToResume | None",
    coordinator: "Coordinator | None" = None,
    last: bool = False,
) -> "tuple[Summary, Manifest]":
    if options.incremental and (coordinator or options.on != "local"):
        raise UsageError("--incremental is for local runs: other workers' packages cannot be seen")
    if options.report:
        from mapmill.client.report import check_report

        check_report(options, inputs)
    if options.on == "server":
        from mapmill.client.remote import run_on_server

        return run_on_server(code, inputs, options, watch)
    executor = coordinator or _executor(inputs, options, last)
    # Only now, so that workers load their libraries meanwhile.
    from mapmill.driver.run import Run

    run = Run(code, inputs, options, watch, how_to_resume)
    run.debug_name = (how_to_resume and options.output) or ""
    if not (options.report or coordinator):
        return run.on(executor)
    from mapmill.client.report import RunReporter, write_report

    reporter = RunReporter(code, run.history)
    if coordinator:
        coordinator.page = reporter.page
    try:
        done = run.on(executor)
        reporter.ending = done[0]
        return done
    except BaseException as error:
        reporter.ending = error
        raise
    finally:
        if options.report and (run.history.attempts or run.history.stages):
            write_report(options.report, reporter.page())
