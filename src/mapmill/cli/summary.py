"""The closing words of a run, for people and for scripts."""

import json
from dataclasses import asdict

from mapmill.spec.failure import Failure, printable
from mapmill.spec.summary import Fault, Summary
from mapmill.spec.units import format_size, plural

_SHOWN_COUNTERS = 20


def as_json(summary: Summary) -> str:
    return json.dumps({"state": "succeeded", **asdict(summary)})


def failure_json(failure: Failure) -> str:
    return json.dumps({"state": "failed", "error": asdict(Fault.of(failure))})


def as_text(summary: Summary) -> str:
    lines = [
        f"Done in {summary.seconds:.1f} s: {plural(summary.input_records, 'record')} "
        f"({format_size(summary.input_bytes)}) in, {plural(summary.output_pairs, 'pair')} "
        f"({format_size(summary.output_bytes)}) out"
        + (f", in {summary.output}" if summary.output else "")
    ]
    counters = list(summary.counters.items())
    lines += [f"  {name}: {value:,}" for name, value in counters[:_SHOWN_COUNTERS]]
    if more := counters[_SHOWN_COUNTERS:]:
        lines.append(f"  and {plural(len(more), 'more counter')}, which --json lists")
    if summary.resumed_tasks:
        lines.append(f"Went on from {plural(summary.resumed_tasks, 'finished task')}.")
    if summary.reused_tasks:
        lines.append(f"Took {plural(summary.reused_tasks, 'map task')} from the cache.")
    if summary.retries:
        lines.append(f"Retried {plural(summary.retries, 'attempt')}.")
    if summary.rejected:
        lines.append(
            f"Skipped {plural(summary.rejected, 'bad record')}: see {summary.rejected_file}"
        )
    lines += [f"Note: {note}." for note in summary.notes]
    lines += [f"Finding: {finding}" for finding in summary.findings]
    return "\n".join(map(printable, lines))
