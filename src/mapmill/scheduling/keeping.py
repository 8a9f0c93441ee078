"""What `--keep STEP` keeps: the finished stages that end with that step's map output."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass

from mapmill.scheduling.plan import Stage
from mapmill.spec import wire
from mapmill.spec.errors import UsageError
from mapmill.spec.job import JobSpec
from mapmill.spec.tasks import Reduce


@dataclass(frozen=True)
class ReachedStage:
    """A stage that the plan has reached."""

    reducer: int | None
    mappers: tuple[int, ...]
    keeps: frozenset[int]
    # Differs if its tasks would not be the same ones.
    shape: str

    @staticmethod
    def of(stage: Stage) -> "ReachedStage":
        work = stage.pieces[0].work if stage.pieces else None
        reducer = work.step if isinstance(work, Reduce) else None
        shape = hashlib.sha256(wire.encode((stage.route, len(stage.pieces), work))).hexdigest()[:16]
        return ReachedStage(reducer, stage.route.mappers, stage.keeps, shape)

    def is_beyond(self, step: int) -> bool:
        reduces = self.reducer is not None and self.reducer >= step
        return reduces or any(mapper > step for mapper in self.mappers)


def step_number(job: JobSpec, name: str) -> int:
    steps = job.steps()
    for step in steps:
        if name == step.name:
            return step.number
    if name.isdecimal() and 0 < int(name) <= len(steps):
        return int(name) - 1
    raise UsageError(f"--keep takes a step's name or number: {', '.join(s.name for s in steps)}")


def stages_kept(passed: Sequence[ReachedStage], freed: Container[int], step: int) -> int:
    """How many, the job's description among them. The last stage passed is unfinished."""
    count = next((at for at, each in enumerate(passed) if each.is_beyond(step)), len(passed) - 1)
    return 0 if count < 2 or any(stage in freed for stage in passed[count].keeps) else count
