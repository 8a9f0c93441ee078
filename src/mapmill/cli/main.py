"""The `mr` command: its subcommands, its interactive shell, and each error's exit status."""

import gc
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

import click

from mapmill.cli import remote
from mapmill.cli.inspect import cache, check, debug, results
from mapmill.cli.output import say
from mapmill.cli.run import coordinator, run, server, worker
from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.failure import printable
from mapmill.spec.version import VERSION

_BUILT_INS = ("cd", "exit", "help")
FAILED, USAGE_ERROR, INTERRUPTED = 1, 2, 130
_CLEAN_UP_S = 2
_interrupted_s: list[float] = []


def _completer(root: click.Command) -> Any:
    from click.shell_completion import ShellComplete, split_arg_string
    from prompt_toolkit.completion import Completer, Completion, PathCompleter
    from prompt_toolkit.document import Document

    class Commands(Completer):
        def get_completions(self, document: Document, event: Any) -> Iterator[Completion]:
            words = split_arg_string(text := document.text_before_cursor)
            prefix = words.pop() if words and not text.endswith(" ") else ""
            items = ShellComplete(root, {}, "mr", "").get_completions(words, prefix)
            found = [item.value for item in items if item.type == "plain"]
            if not words:
                found += [each for each in _BUILT_INS if each.startswith(prefix)]
            elif words[0] == "cd":
                found = []
            yield from (Completion(each, -len(prefix)) for each in found)
            if words and not found:
                yield from PathCompleter(expanduser=True).get_completions(Document(prefix), event)

    return Commands()


def _execute(words: list[str]) -> None:
    if words[0] == "cd":
        try:
            os.chdir(words[1] if words[1:] else os.path.expanduser("~"))
        except OSError as error:
            say(f"cd: {error.strerror}")
        return
    if words[0] == "help":
        words = [*words[1:], "--help"]
    # A child process runs the command, so that Ctrl-C ends it and not the shell.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        subprocess.call([sys.executable, "-P", "-m", "mapmill", *words])
    finally:
        signal.signal(signal.SIGINT, before)


@click.command(short_help="Type commands, with history and completion.")
@click.pass_context
def shell(context: click.Context) -> None:
    """Type `mr` commands without the `mr`. Tab completes; `exit` or Ctrl-D leaves."""
    from platformdirs import user_state_path
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory

    from mapmill.storage.local import os_errors

    history = user_state_path("mapmill") / "history"
    with os_errors("write", str(history)):
        history.parent.mkdir(0o700, parents=True, exist_ok=True)
        history.touch(0o600)
    completer = _completer(context.find_root().command)
    session = PromptSession[str](
        "mr> ", history=FileHistory(history), completer=completer, complete_while_typing=False
    )
    say("Type help to list the commands, and exit to leave.")
    with suppress(EOFError):
        while True:
            try:
                words = list(map(os.path.expanduser, shlex.split(session.prompt())))
            except KeyboardInterrupt:
                continue
            except ValueError as error:
                say(f"mr: {error}")
                continue
            if (words := words[words[:1] == ["mr"] :]) in (["exit"], ["quit"]):
                return
            if words:
                _execute(words)


@click.group(
    commands=[
        *(run, check, debug, cache, results, coordinator, worker, server, shell),
        *(remote.login, remote.logout, remote.whoami, remote.upload, remote.files),
        *(remote.submit, remote.jobs, remote.status, remote.logs, remote.cancel, remote.delete),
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
