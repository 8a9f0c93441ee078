"""The entries of a run's journal: all that is needed to resume after the driver has died."""

from msgspec import Struct

from mapmill.spec.tasks import TaskResult

JOURNAL_VERSION = 1
# A task's place in its stage: its input's number, then its block's if that input was rechunked.
TaskIndex = tuple[int, int]
WHOLE = -1


class Kept(Struct, frozen=True):
    """The stages that `--keep` reuses although the code has changed: from 1 on, by their shapes."""

    step: str
    shapes: tuple[str, ...]
    # What those stages were planned for.
    workers: int


class RunStarted(Struct, frozen=True, tag="Began"):
    """The first entry of a run."""

    format_version: int
    run: str = ""
    # A digest of each thing that the results depend on, by a name that can be shown.
    fingerprint: dict[str, str] = {}
    kept: Kept | None = None


class TokenAdmitted(Struct, frozen=True, tag="Admitted"):
    """A worker token, by its SHA-256, that stays valid after a restart."""

    token_digest: str


class Accepted(Struct, frozen=True, tag="Accepted"):
    """The attempt that counts for a task."""

    stage: int
    order: TaskIndex
    attempt: str
    result: TaskResult


class Dropped(Struct, frozen=True, tag="Dropped"):
    """A task (with no `order`, a whole stage) that no longer counts. Nor does any later stage."""

    stage: int
    order: TaskIndex | None


class Publishing(Struct, frozen=True, tag="Publishing"):
    """The start of the commit. A mark says that the output is built, and how to recognise it."""

    mark: str = ""


class Published(Struct, frozen=True, tag="Published"):
    """The end of the commit."""


Entry = RunStarted | TokenAdmitted | Accepted | Dropped | Publishing | Published
