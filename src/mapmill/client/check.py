"""`mr check`: runs a job on a sample in ways that must agree, and shrinks any disagreement."""

import math
import pickle
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mapmill.client.check_trials import (
    Record,
    Sample,
    TrialResult,
    Trials,
    TrialSettings,
    draw_sample,
)
from mapmill.columns.values import dumps
from mapmill.driver.inputs import InputListing
from mapmill.driver.options import Options
from mapmill.job.context import UserContext
from mapmill.job.loader import load
from mapmill.job.model import Job, describe, streams
from mapmill.scheduler.splits import source_of
from mapmill.spec.errors import JobFailed, TaskError, UsageError
from mapmill.spec.failure import shorten, show
from mapmill.spec.formats import PATHS
from mapmill.spec.job import JobCode
from mapmill.storage.routing import RoutingStore
from mapmill.task.errors import UserErrors
from mapmill.worker.resources import cores

Pair = tuple[Any, Any]
_TOLERANCE = 1e-9
_MIN_RECORDS, _MAX_RECORDS = 12, 2000
_TRIAL_S, _TIMING_S, _SHRINKING_S = 0.3, 1, 5
_SHOWN = 5
_PLAIN = TrialSettings()
_COMPARISONS = (
    ("chance", _PLAIN, "the result depends on chance: two identical runs differ"),
    (
        "boundaries",
        TrialSettings(0, True),
        "the result depends on how the input is split, so state is kept across records",
    ),
    *(
        ("combiner", TrialSettings(passes, divided), "the combiner changes the answer")
        for passes in (1, 2)
        for divided in (False, True)
    ),
)


def _comparable(value: Any, floats: list[float]) -> Any:
    """Return a hashable form of `value`, moving its floats to `floats` for a tolerant comparison.

    Classes are compared by name, since each trial loads its own.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        floats.append(value)
        return "float"
    if isinstance(value, list | tuple):
        return type(value).__name__, *(_comparable(item, floats) for item in value)
    if isinstance(value, dict):
        return "dict", _comparable(sorted(value.items(), key=lambda item: repr(item[0])), floats)
    if isinstance(value, set | frozenset):
        return "set", *sorted(repr(item) for item in value)
    if " at 0x" in (text := repr(value)) and not isinstance(value, str | bytes):
        return type(value).__name__, _comparable(value.__getstate__(), floats)
    if hasattr(value, "__dataclass_fields__"):
        return _comparable([getattr(value, name) for name in value.__dataclass_fields__], floats)
    return text


def _grouped(pairs: Sequence[Pair]) -> dict[Any, list[tuple[list[float], Pair]]]:
    groups = defaultdict(list)
    for pair in pairs:
        floats: list[float] = []
        groups[_comparable(pair, floats)].append((floats, pair))
    return groups


def _close(left: list[float], right: list[float]) -> bool:
    return all(
        math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-12) or (a != a and b != b)
        for a, b in zip(left, right, strict=True)
    )


def differences(left: Sequence[Pair], right: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs only in `left` and those only in `right`, ignoring order and rounding."""
    only_left, unmatched = [], _grouped(right)
    for outline, own in _grouped(left).items():
        others = unmatched[outline]
        for floats, pair in own:
            match = next((at for at, each in enumerate(others) if _close(floats, each[0])), None)
            if match is None:
                only_left.append(pair)
            else:
                del others[match]
    return only_left, [pair for others in unmatched.values() for _, pair in others]


@dataclass(frozen=True)
class Finding:
    """A bug that the check found, with the fewest records that show it."""

    kind: str
    message: str
    records: list[str]
    # For each of the two trials, the pairs that only it gave.
    outputs: list[tuple[str, list[str]]] = field(default_factory=list)
    traceback: str = ""


@dataclass(frozen=True)
class CheckResult:
    """The result of `mr check`. Its fields are those of `--json`."""

    records: int
    findings: list[Finding]
    pairs: list[str]
    # Estimates for the full run.
    shuffle_bytes: int | None = None
    seconds: float | None = None


def _shrink(records: list[Record], shows: Callable[[list[Record]], bool]) -> list[Record]:
    """Remove ever smaller ranges of records, as long as the bug still shows."""
    deadline_s, size = time.monotonic() + _SHRINKING_S, len(records)
    while size > 1:
        size, start = (size + 1) // 2, 0
        while start < len(records) and time.monotonic() < deadline_s:
            if (fewer := records[:start] + records[start + size :]) and shows(fewer):
                records = fewer
            else:
                start += size
    return records


def _shown(records: Sequence[Record]) -> list[str]:
    texts = [
        f"{r.source}: {shorten(show(pickle.loads(dumps(r.value))), 200)}" for r in records[:10]
    ]
    return texts + [f"and {len(records) - 10:,} more"] * (len(records) > 10)


def _pairs(pairs: Sequence[Pair]) -> list[str]:
    return [shorten(show(pair), 200) for pair in pairs[:_SHOWN]]


def _contrast(plain: TrialResult, other: TrialResult) -> tuple[list[str], list[str]] | None:
    if plain.failure:
        return None
    if other.failure:
        return _pairs(plain.pairs), [f"fails: {other.failure.message}"]
    only_plain, only_other = differences(plain.pairs, other.pairs)
    return (_pairs(only_plain), _pairs(only_other)) if only_plain or only_other else None


def _failure(trials: Trials, records: list[Record], first: TrialResult) -> Finding:
    seen = first.failure

    def fails(some: list[Record]) -> bool:
        nonlocal seen
        failure = trials.run(some, _PLAIN).failure
        alike = failure and seen and failure.message[:30] == seen.message[:30]
        seen = failure if alike else seen
        return bool(alike)

    records = _shrink(records, fails)
    assert seen
    return Finding("failure", seen.message, _shown(records), traceback=seen.traceback)


def _compare(
    trials: Trials, records: list[Record], plain: TrialResult, combines: bool
) -> list[Finding]:
    """Return at most the first finding, since its cause would also fail the later comparisons."""
    for kind, settings, message in _COMPARISONS if combines else _COMPARISONS[:2]:
        if not (seen := _contrast(plain, trials.run(records, settings))):
            continue

        def differs(some: list[Record], settings: TrialSettings = settings) -> bool:
            nonlocal seen
            found = _contrast(trials.run(some, _PLAIN), trials.run(some, settings))
            seen = found or seen
            return bool(found)

        records = _shrink(records, differs)
        names = ("once", "again") if settings == _PLAIN else (str(_PLAIN), str(settings))
        return [Finding(kind, message, _shown(records), list(zip(names, seen, strict=True)))]
    return []


def _busy_s(outcome: TrialResult, user_only: bool = False) -> float:
    figures = [stage.figures for stage in outcome.stages if stage.figures]
    return sum(each.user_s + each.engine_s * (not user_only) for each in figures)


def _estimate(trials: Trials, sample: Sample, count: int) -> tuple[int | None, float | None]:
    """Extrapolate shuffle bytes and seconds. Subtracting a tiny trial removes the fixed cost."""
    few, many = sample.some(1), sample.some(count)
    small, large = (trials.run(records, TrialSettings(1)) for records in (few, many))
    if small.failure or large.failure:
        return None, None
    rest = max(sample.total_records - len(many), 0) / max(len(many) - len(few), 1)

    def scaled(measure: Callable[[TrialResult], float]) -> float:
        return measure(large) + rest * max(measure(large) - measure(small), 0)

    def shuffled(outcome: TrialResult) -> float:
        return sum(stage.total_bytes for stage in outcome.stages if "reduce" in stage.label)

    return int(scaled(shuffled)), round(scaled(_busy_s) / cores(), 2)


def _load(code: JobCode, options: Options, scratch: str) -> Job:
    try:
        with (
            UserContext(options.params, options.files, options.arguments).active(),
            UserErrors("loading the job"),
        ):
            return load(code, scratch)
    except TaskError as error:
        raise (
            UsageError(str(error)) if error.failure.usage else JobFailed(error.failure)
        ) from None


def check(code: JobCode, inputs: Sequence[str], options: Options) -> CheckResult:
    with tempfile.TemporaryDirectory(prefix="mapmill-") as scratch:
        job = _load(code, options, scratch)
        files = InputListing(inputs, RoutingStore()).files(scratch)
        if (format := options.input_format or describe(job).input_format) == PATHS:
            raise UsageError("mr check cannot take a sample for mapper_raw")
        options = replace(options, csv=job.csv | options.csv)
        sample = draw_sample(
            [source_of(file, format) for file in files], options, streams(job.steps[0].mapper)
        )
    trials, records = Trials(code, options), sample.some(_MIN_RECORDS)
    if not records:
        raise UsageError("the inputs hold no records to check with")
    record_s = max(_busy_s(trials.run(records, _PLAIN), user_only=True) / len(records), 1e-6)
    records = sample.some(min(max(int(_TRIAL_S / record_s), _MIN_RECORDS), _MAX_RECORDS))
    if (plain := trials.run(records, _PLAIN)).failure:
        return CheckResult(len(records), [_failure(trials, records, plain)], [])
    combines = any(step.combiner is not None and not step.builtin for step in job.steps)
    findings = _compare(trials, records, plain, combines)
    estimate = _estimate(trials, sample, max(int(_TIMING_S / record_s), len(records)))
    return CheckResult(len(records), findings, _pairs(plain.pairs), *estimate)
