"""A job's shape, without its code, for a planner that never loads the job."""

from itertools import count

from mapmill.job.model import Job, Loop, streams
from mapmill.spec.job import JobSpec, LoopSpec, StepSpec


def _step(job: Job, number: int) -> StepSpec:
    step = job.steps[number]
    name = job.step_name(number)
    return StepSpec(
        number, name, step.inputs, step.sides, step.shuffles, step.reducers, step.total_order
    )


def describe(job: Job) -> JobSpec:
    numbers = count()
    items = [
        LoopSpec(
            tuple(_step(job, next(numbers)) for _ in item.steps), item.max_rounds, item.until_zero
        )
        if isinstance(item, Loop)
        else _step(job, next(numbers))
        for item in job.items
    ]
    input_format = job.input_format or ("lines" if streams(job.steps[0].mapper) else None)
    return JobSpec(tuple(items), input_format, job.output_folder is not None)
