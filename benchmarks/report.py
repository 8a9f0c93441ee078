"""Write results as Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks import machine
from benchmarks.model import Figure, Group, Result, Results

RUN_COLUMNS = (
    "Case",
    "Contender",
    "Median s",
    "Range s",
    "Ratio to first",
    "CPU / wall",
    "Answer",
)
FIGURE_COLUMNS = ("Figure", "Measured", "Target", "Verdict")


def preamble(runs: int, scale: float, seed: int) -> str:
    caveat = "" if scale == 1 else " The targets are meant for scale 1."
    return (
        "# Benchmarks\n\n"
        f"- Hardware: {machine.hardware()}\n"
        f"- Versions: {machine.versions()}\n"
        f"- Whole-process times. Runs of each: {runs}. Seed {seed}, scale {scale:g}.{caveat}\n"
    )


def section(group: Group, results: Results) -> str:
    rows = [row for case, contenders in results.items() for row in _run_rows(case, contenders)]
    blocks = [f"## {group.name}\n", _table(RUN_COLUMNS, rows)]
    if figures := list(_figure_rows(group.figures, results)):
        blocks.append(_table(FIGURE_COLUMNS, figures))
    return "\n".join(blocks)


def _run_rows(case: str, contenders: Mapping[str, Result]) -> Iterator[Sequence[str]]:
    first = next(iter(contenders.values()))
    for label, result in contenders.items():
        if result.failure:
            yield case, label, "", "", "", "", f"FAILED: {result.failure.splitlines()[0]}"
            continue
        times_s = [run.wall_s for run in result.runs]
        yield (
            case,
            label,
            f"{result.wall_s:.2f}",
            f"{min(times_s):.2f} to {max(times_s):.2f}",
            "" if first.failure else f"{result.wall_s / first.wall_s:.2f}",
            f"{result.busy_cores:.2f}",
            "verified" if result.verified else "not compared",
        )


def _figure_rows(figures: Iterable[Figure], results: Results) -> Iterator[Sequence[str]]:
    sound = {
        case: {label: result for label, result in contenders.items() if not result.failure}
        for case, contenders in results.items()
    }
    for figure in figures:
        try:
            value = figure.value(sound)
        except KeyError:
            continue
        if value is not None:
            yield figure.title, f"{value:.2f}", *_judged(figure, value)


def _judged(figure: Figure, value: float) -> tuple[str, str]:
    if figure.at_least is not None:
        target, met = f"at least {figure.at_least:g}", value >= figure.at_least
    elif figure.at_most is not None:
        target, met = f"at most {figure.at_most:g}", value <= figure.at_most
    else:
        return "", ""
    return target, "met" if met else "not met"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    lines = [columns, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
