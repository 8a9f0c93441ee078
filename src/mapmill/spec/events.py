"""Facts that executors report. They may come late, twice or never, so each names its attempt."""

from msgspec import Struct

from mapmill.spec.failure import Failure, Place
from mapmill.spec.tasks import Block, TaskResult, UserCall


class Progressed(Struct, frozen=True, tag="Progressed"):
    """Also the heartbeat."""

    attempt: str
    fraction: float


class Logged(Struct, frozen=True, tag="Logged"):
    """What the attempt's process has printed since it last said."""

    attempt: str
    text: str


class BlockWritten(Struct, frozen=True, tag="BlockCut"):
    attempt: str
    block: Block


class Finished(Struct, frozen=True, tag="Finished"):
    attempt: str
    result: TaskResult


class Failed(Struct, frozen=True, tag="Failed"):
    """The attempt raised."""

    attempt: str
    failure: Failure


class Lost(Struct, frozen=True, tag="Lost"):
    """The attempt's process died, or went silent."""

    attempt: str
    how: str
    out_of_memory: bool = False
    # It ended by itself, which user code may have caused.
    crashed: bool = False
    # Set if it died inside user code.
    call: UserCall | None = None
    skippable: bool = False
    place: Place | None = None


class HandedBack(Struct, frozen=True, tag="HandedBack"):
    """The worker will not finish the attempt, through no fault of the task."""

    attempt: str


# What an attempt reports while it goes on.
Update = Progressed | Logged | BlockWritten
Event = Update | Finished | Failed | Lost | HandedBack
