"""Explains why a job is slow, in sentences derived from its stages' metrics."""

from collections.abc import Iterable, Iterator

from mapmill.spec.failure import printable
from mapmill.spec.summary import HotLine, Progress, ShuffleMetrics, TaskMetrics, merge

# Smaller shuffles and shorter jobs get no findings.
_MIN_PAIRS, _MIN_S = 100_000, 20
_HOT_SHARE, _COMBINER_FACTOR, _USER_CODE_SHARE = 0.25, 10, 0.75
# Less is too few samples to go by.
_MIN_SAMPLED_S, _MIN_LINE_SHARE = 0.5, 0.01


def hot_lines(metrics: TaskMetrics) -> list[tuple[HotLine, float]]:
    """The lines that are worth showing, each with its share of the tasks' time."""
    lines = metrics.hot_lines if metrics.sampled_s >= _MIN_SAMPLED_S else ()
    return [(line, share) for line in lines if (share := metrics.share_of(line)) >= _MIN_LINE_SHARE]


def _of_shuffle(shuffled: ShuffleMetrics) -> Iterator[tuple[str, str]]:
    if shuffled.pairs < _MIN_PAIRS:
        return
    for key, count in shuffled.hot_keys[:1]:
        if (share := count / shuffled.pairs) >= _HOT_SHARE and shuffled.reducers > 1:
            yield "hot", f"one key holds {share:.0%} of the shuffle, all for one reducer: {key}"
    if (factor := shuffled.pairs / (shuffled.combined_pairs or shuffled.pairs)) >= _COMBINER_FACTOR:
        about = f"{float(f'{factor:.2g}'):,.0f}×"
        text = f"a combiner would shrink this shuffle about {about}, if the reducer allows one"
        yield "combiner", text


def _of_job(metrics: TaskMetrics) -> Iterator[str]:
    if metrics.spills:
        times = "once" if metrics.spills == 1 else f"{metrics.spills:,} times"
        yield f"spilled {times}: more {'--memory' if metrics.cramped else '--reducers'} would help"
    if (total_s := metrics.user_s + metrics.engine_s + metrics.waiting_s) >= _MIN_S:
        if (share := metrics.user_s / total_s) >= _USER_CODE_SHARE:
            text = f"the job's own code takes {share:.0%} of the time"
            # Without the source, since a server shows findings to admins too.
            for line, part in hot_lines(metrics)[:1]:
                where = printable(f"{line.file}:{line.line} in {line.function}")
                text += f"; its hottest line is {where} ({part:.0%})"
            yield text
        if (share := metrics.waiting_s / total_s) >= 0.5:
            yield f"{share:.0%} of the time goes to waiting for storage or for a free core"


def findings(stages: Iterable[Progress]) -> list[str]:
    measured = [(stage, stage.figures) for stage in stages if stage.figures]
    # Keyed by steps and kind, so that a loop's rounds do not repeat a finding.
    unique: dict[object, str] = {}
    for stage, metrics in measured:
        for kind, text in _of_shuffle(metrics.shuffled) if metrics.shuffled else ():
            where = "" if stage.label == "map" else f"{stage.steps[-1]}: "
            unique.setdefault((stage.steps, kind), where + text)
    return [*unique.values(), *_of_job(merge([metrics for _, metrics in measured]))]
