"""Jobs made of commands, and the arguments that a job takes for itself."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from mapmill.spec.errors import UsageError

if TYPE_CHECKING:
    from mapmill.spec.job import JobCode

_ARGUMENTS = "mapmill.arguments"
PARAMETERS = (
    click.option("--mapper", metavar="CMD", help="Instead of JOB: a Hadoop Streaming command."),
    click.option("--combiner", metavar="CMD", help="Likewise."),
    click.option("--reducer", metavar="CMD", help="Likewise."),
    click.option("--key-fields", type=int, metavar="N", help="Of the mapper's lines. Default: 1."),
    click.option("--partition-fields", type=int, metavar="N", help="Default: the whole key."),
)


class JobCommand(click.Command):
    def parse_args(self, context: click.Context, given: list[str]) -> list[str]:
        """Once a job and an input have been named, what follows `--` is the job's own."""
        end = given.index("--") if "--" in given else len(given)
        if given[end + 1 :]:
            named = self.make_parser(context).parse_args(given[:end])[0].get("inputs")
            if isinstance(named, tuple) and named:
                given, context.meta[_ARGUMENTS] = given[:end], given[end + 1 :]
        return super().parse_args(context, given)


def _attach(path: str, files: dict[str, str]) -> str:
    """Return the path by which a task finds it."""
    from mapmill.runner.sources import source_files
    from mapmill.spec.job import JobCode

    real, is_python = os.path.abspath(path), path.endswith(".py")
    if not os.path.isfile(path) or (os.path.isabs(path) and not is_python):
        return path
    if os.path.normpath(path).startswith("../"):
        path = f"./{os.path.basename(real)}"
    imported = source_files(JobCode(real), ()) if is_python else {}
    for name, file in {os.path.basename(real): real, **imported}.items():
        name = os.path.normpath(os.path.join(os.path.dirname(path), name))
        if files.setdefault(name, str(file)) != str(file):
            raise UsageError(f"two of the job's files are named {name}")
    return path


def with_files(words: Iterable[str], files: dict[str, str]) -> list[str]:
    """A task runs in a folder of its own, so files named by a relative path go along."""
    from mapmill.job.command import paths_in

    placed = []
    for word in words:
        option, equals, path = word.partition("=") if word.startswith("-") else ("", "", word)
        placed.append(option + equals + _attach(path, files))
        for inner in paths_in([path]):
            _attach(inner, files)
    return placed


def job_arguments(files: dict[str, str]) -> list[str]:
    return with_files(click.get_current_context().meta.get(_ARGUMENTS, ()), files)


def streaming_job(
    files: dict[str, str],
    mapper: str | None,
    combiner: str | None,
    reducer: str | None,
    key_fields: int | None,
    partition_fields: int | None,
) -> "JobCode | None":
    if mapper is None and reducer is None:
        if combiner or key_fields or partition_fields:
            raise UsageError("--combiner and the options for fields need --mapper or --reducer")
        return None
    from mapmill.client.shipping import ship
    from mapmill.job.command import command, words_of
    from mapmill.job.model import Job, Step

    def words(text: str) -> list[str]:
        return with_files(words_of(text), files)

    fields = 1 if key_fields is None else key_fields
    first = command(
        words("cat" if mapper is None else mapper),
        key_fields=fields,
        partition_fields=partition_fields,
    )
    if reducer is None:
        # Hadoop then sorts, and combines any number of times. Once is the same for any splits.
        combiner, reducer = None, combiner
    others = (None if text is None else command(words(text)) for text in (combiner, reducer))
    return ship(Job(Step(first, *others)), (), resumable=True)[0]
