"""Time Mapmill beside its peers and print Markdown tables.

The exit status is 1 if a run fails or answers differ. A missed target is only reported.
"""

import argparse
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import chart, report
from benchmarks.cases import GROUPS
from benchmarks.datasets import DataCache
from benchmarks.engines import ENGINES, PYSPARK, ROOT
from benchmarks.isolation import isolate
from benchmarks.measure import ON_LINUX
from benchmarks.model import Group
from benchmarks.runner import run_case


def make_parser() -> argparse.ArgumentParser:
    listing = [f"  {group.name}: {' '.join(case.name for case in group.cases)}" for group in GROUPS]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["groups and their cases:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="groups or cases (default: all)")
    add("--runs", type=int, default=3, help="runs of each contender (default: 3)")
    add("--scale", type=float, default=1.0, help="factor on the size of the data (default: 1)")
    add("--seed", type=int, default=1, help="seed of the data (default: 1)")
    add(
        "--engines",
        type=lambda text: text.split(","),
        default=list(ENGINES),
        help=f"some of {','.join(ENGINES)} (default: all)",
    )
    add(
        "--data",
        type=Path,
        default=ROOT / "benchmarks" / "data",
        metavar="DIR",
        help="where generated data is kept (default: benchmarks/data)",
    )
    add("--chart", type=Path, metavar="SVG", help="where to draw the headline")
    add("--generate-only", action="store_true", help="make the data and time nothing")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_intermixed_args()
    names = {each.name for group in GROUPS for each in (group, *group.cases)}
    if unknown := set(options.names) - names:
        parser.error(f"no such group or case: {', '.join(sorted(unknown))}; --help lists them")
    if unknown := set(options.engines) - set(ENGINES):
        parser.error(f"no such engine: {', '.join(sorted(unknown))}; --help lists them")
    if options.runs < 1 or options.scale <= 0 or options.seed < 0:
        parser.error("--runs and --scale must be above zero, and --seed not below it")
    return options


def select(names: list[str], engines: list[str]) -> list[Group]:
    """Cut the groups down to the named cases and the contenders on the named engines."""
    groups = []
    for group in GROUPS:
        cases = []
        for case in group.cases:
            contenders = [each for each in case.contenders if each.engine.name in engines]
            if contenders and (not names or group.name in names or case.name in names):
                cases.append(replace(case, contenders=contenders))
        if cases:
            groups.append(replace(group, cases=cases))
    return groups


def run_groups(groups: list[Group], data: DataCache, runs: int, svg: Path | None) -> bool:
    """Print each group's tables as it ends. Return whether every run gave the right answer."""
    print(report.preamble(runs, data.scale, data.seed), flush=True)
    failed = False
    for group in groups:
        results = {case.name: run_case(case, data, runs) for case in group.cases}
        print(report.section(group, results), flush=True)
        if svg and group.name == "headline":
            svg.write_text(chart.draw(results))
        failed |= any(result.failure for case in results.values() for result in case.values())
    return not failed


def main() -> int:
    parser = make_parser()
    options = parse(parser)
    groups = select(options.names, options.engines)
    contenders = [each for group in groups for case in group.cases for each in case.contenders]
    if not contenders:
        parser.error("none of those cases runs on those engines")
    for case in (case for group in groups for case in group.cases if case.download):
        case.download()
    data = DataCache(options.data.resolve(), options.seed, options.scale)
    if options.generate_only:
        for contender in contenders:
            data.fetch(contender.dataset)
        return 0
    engines = {contender.engine for contender in contenders}
    for engine in engines:
        if engine.package and not find_spec(engine.package):
            parser.error(f"install {engine.package}, or leave {engine.name} out of --engines")
    if ON_LINUX and not isolate() and PYSPARK in engines:
        parser.error("PySpark needs `unshare -rn`: allow that, or leave pyspark out of --engines")
    return 0 if run_groups(groups, data, options.runs, options.chart) else 1


if __name__ == "__main__":
    sys.exit(main())
