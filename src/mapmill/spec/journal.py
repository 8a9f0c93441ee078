"""The entries of a run's journal: all that is needed to go on after the runner has died."""

from msgspec import Struct

from mapmill.spec.tasks import TaskResult

JOURNAL_VERSION = 1
# A task's place in its stage: its piece's number, then its block's if it was cut from that piece.
TaskIndex = tuple[int, int]
WHOLE = -1


class Kept(Struct, frozen=True):
    """The code has changed, and the user vouches for the stages from 1 on with these shapes."""

    step: str
    shapes: tuple[str, ...]
    # What those stages were planned for.
    workers: int


class RunStarted(Struct, frozen=True, tag="Began"):
    format_version: int
    run: str = ""
    # A digest of each thing that the results depend on, by a name that can be shown.
    fingerprint: dict[str, str] = {}
    kept: Kept | None = None


class TokenAdmitted(Struct, frozen=True, tag="Admitted"):
    """Workers that hold the token with this SHA-256 may go on working after a restart."""

    token_digest: str


class Accepted(Struct, frozen=True, tag="Accepted"):
    stage: int
    order: TaskIndex
    attempt: str
    result: TaskResult


class Dropped(Struct, frozen=True, tag="Dropped"):
    """This task, or with no order its whole stage, no longer counts. Nor does any later stage."""

    stage: int
    order: TaskIndex | None


class Publishing(Struct, frozen=True, tag="Publishing"):
    """Parts may be on the move. A mark says that the output is built, and how to recognise it."""

    mark: str = ""


class Published(Struct, frozen=True, tag="Published"):
    pass


Entry = RunStarted | TokenAdmitted | Accepted | Dropped | Publishing | Published
