"""`mr shell`, an interactive prompt for `mr` commands."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from mapmill.cli.output import say

_BUILT_INS = ("cd", "exit", "help")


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
            if words[:1] == ["cd"] or not words:
                found = (
                    []
                    if words
                    else found + [each for each in _BUILT_INS if each.startswith(prefix)]
                )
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
