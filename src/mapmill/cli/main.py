"""The `mr` command: its subcommands, and how every error ends it."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from mapmill.cli.results import results
from mapmill.cli.run import run
from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.version import VERSION

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130


@click.group(commands=[run, results], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="mapmill %(version)s")
def mr() -> None:
    """MapReduce for people who write Python.

    \b
    Example:
      mr run wordcount.py books/ -o out
      mr results out
    """


def _interrupt(number: int, frame: object) -> NoReturn:
    # A second Ctrl-C must not cut short the clean-up that the first one begins.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def _complain(message: str, status: int) -> int:
    from mapmill.spec.failure import printable

    click.echo(f"mr: {printable(message, one_line=status == WRONG_CALL)}", err=True)
    return status


def _status_of(arguments: Sequence[str] | None) -> int:
    try:
        mr.main(arguments, "mr", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return WRONG_CALL
    except click.ClickException as error:
        return _complain(error.format_message(), WRONG_CALL)
    except UsageError as error:
        return _complain(str(error), WRONG_CALL)
    except (JobFailed, StorageError) as error:
        return _complain(str(error), FAILED)
    except (click.Abort, KeyboardInterrupt):
        return _complain("interrupted", INTERRUPTED)
    return 0


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, _interrupt)
    status = _status_of(arguments)
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
