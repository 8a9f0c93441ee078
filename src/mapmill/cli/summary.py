"""The closing words of a run, for people and for scripts."""

import json

from msgspec.structs import asdict

from mapmill.runner.run import Summary
from mapmill.spec.failure import Failure, Place, printable
from mapmill.spec.units import format_size, plural

_SHOWN_COUNTERS = 20


def as_json(summary: Summary) -> str:
    return json.dumps({"state": "succeeded", **asdict(summary)})


def failure_json(failure: Failure) -> str:
    place = failure.place or Place("")
    error = {
        "message": failure.message,
        "source": place.source or None,
        "line": place.line,
        "record": place.text or None,
        "traceback": failure.traceback or None,
    }
    return json.dumps({"state": "failed", "error": error})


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
    if summary.retries:
        lines.append(f"Retried {plural(summary.retries, 'attempt')}.")
    if summary.rejected:
        lines.append(
            f"Skipped {plural(summary.rejected, 'bad record')}: see {summary.rejected_file}"
        )
    lines += [f"Note: {note}." for note in summary.notes]
    return "\n".join(map(printable, lines))
