"""Plain sentences on why a job is slow, from its stages' figures."""

from collections.abc import Iterable, Iterator

from mapmill.spec.metrics import ShuffleMetrics, TaskMetrics, merge
from mapmill.spec.summary import Progress

# Below these, nothing is slow enough to be worth a word.
_LEAST_PAIRS, _LEAST_S = 100_000, 20
_HOT_SHARE, _WORTH_COMBINING, _MOST_OF_THE_TIME = 0.25, 10, 0.75


def _of_shuffle(shuffled: ShuffleMetrics) -> Iterator[tuple[str, str]]:
    if shuffled.pairs < _LEAST_PAIRS:
        return
    for key, count in shuffled.hot_keys[:1]:
        if (share := count / shuffled.pairs) >= _HOT_SHARE and shuffled.reducers > 1:
            yield "hot", f"one key holds {share:.0%} of the shuffle, all for one reducer: {key}"
    if (factor := shuffled.pairs / (shuffled.combined_pairs or shuffled.pairs)) >= _WORTH_COMBINING:
        about = f"{float(f'{factor:.2g}'):,.0f}×"
        yield (
            "combiner",
            f"a combiner would shrink this shuffle about {about}, if the reducer allows one",
        )


def _of_job(figures: TaskMetrics) -> Iterator[str]:
    if figures.spills:
        times = "once" if figures.spills == 1 else f"{figures.spills:,} times"
        yield f"spilled {times}: more {'--memory' if figures.cramped else '--reducers'} would help"
    if (total_s := figures.user_s + figures.engine_s + figures.waiting_s) >= _LEAST_S:
        if (share := figures.user_s / total_s) >= _MOST_OF_THE_TIME:
            yield f"the job's own code takes {share:.0%} of the time"
        if (share := figures.waiting_s / total_s) >= 0.5:
            yield f"{share:.0%} of the time goes to waiting for storage or for a free core"


def findings(stages: Iterable[Progress]) -> list[str]:
    measured = [(stage, stage.figures) for stage in stages if stage.figures]
    # A loop's rounds would each say the same.
    said: dict[object, str] = {}
    for stage, figures in measured:
        for kind, text in _of_shuffle(figures.shuffled) if figures.shuffled else ():
            where = "" if stage.label == "map" else f"{stage.steps[-1]}: "
            said.setdefault((stage.steps, kind), where + text)
    return [*said.values(), *_of_job(merge([figures for _, figures in measured]))]
