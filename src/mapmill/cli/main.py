"""The `mr` command: its subcommands, and the message and exit status for each kind of error."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import click

from mapmill.cli.account import login, logout, whoami
from mapmill.cli.debug import cache, check, debug
from mapmill.cli.jobs import cancel, delete, files, jobs, logs, status, submit, upload
from mapmill.cli.results import results
from mapmill.cli.run import coordinator, run, worker
from mapmill.cli.server import server
from mapmill.cli.shell import shell
from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.version import VERSION

FAILED, USAGE_ERROR, INTERRUPTED = 1, 2, 130
_CLEAN_UP_S = 2
_interrupted_s: list[float] = []


@click.group(
    commands=[
        *(run, check, debug, cache, results, coordinator, worker, server, shell),
        *(login, logout, whoami),
        *(upload, files, submit, jobs, status, logs, cancel, delete),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, message="mapmill %(version)s")
def mr() -> None:
    """MapReduce for people who write Python.

    \b
    Example:
      mr run wordcount.py books/ -o out
      mr results out
    """


def _interrupt(number: int, frame: object) -> None:
    """A quick second Ctrl-C must not abort the clean-up that the first one started."""
    if not _interrupted_s:
        _interrupted_s.append(time.monotonic())
        raise KeyboardInterrupt(number)
    if time.monotonic() - _interrupted_s[0] > _CLEAN_UP_S:
        os._exit(INTERRUPTED)


def _print_error(message: str, code: int, error: BaseException) -> int:
    from mapmill.spec.failure import printable

    click.echo(f"mr: {printable(message, one_line=code == USAGE_ERROR)}", err=True)
    for note in getattr(error, "__notes__", ()):
        click.echo(f"\n{printable(note, one_line=False)}", err=True)
    return code


def _run_command(afterwards: list[Callable[[], None]]) -> int:
    try:
        on_terminal = os.isatty(0) and os.isatty(1) and "_MR_COMPLETE" not in os.environ
        mr.main(
            sys.argv[1:] or ["shell"] * on_terminal, "mr", standalone_mode=False, obj=afterwards
        )
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return USAGE_ERROR
    except click.ClickException as error:
        return _print_error(error.format_message(), USAGE_ERROR, error)
    except UsageError as error:
        return _print_error(str(error), USAGE_ERROR, error)
    except (JobFailed, StorageError) as error:
        return _print_error(str(error), FAILED, error)
    except OSError as error:
        from mapmill.storage.local import full_disk_message

        if not (message := full_disk_message(error)):
            raise
        return _print_error(message, FAILED, error)
    except (click.Abort, KeyboardInterrupt) as error:
        return _print_error("interrupted", INTERRUPTED, error.__cause__ or error)
    return 0


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, _interrupt)
    # Commands add actions here that must wait until their error has been printed.
    afterwards: list[Callable[[], None]] = []
    code = _run_command(afterwards)
    for action in afterwards:
        action()
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if "mapmill.executors.ray" in sys.modules:  # Ray's exit handler would sleep and disconnect.
        os._exit(code)
    gc.freeze()  # Skips a needless garbage collection of all modules at exit.
    sys.exit(code)
