"""Renders HTML with Jinja. Every value is escaped, and unprintable characters are made visible."""

import base64
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from mapmill.report import charts
from mapmill.report.findings import findings
from mapmill.spec.api import UNFINISHED, Job, Log
from mapmill.spec.failure import printable, shorten
from mapmill.spec.metrics import merge
from mapmill.spec.summary import AttemptRecord
from mapmill.spec.units import format_seconds, format_size, plural

STATIC = Path(__file__).with_name("static")
SHOWN_LOGS = 50


@dataclass(frozen=True)
class JobReport:
    """The data that a job's page shows."""

    job: Job
    attempts: Sequence[AttemptRecord]
    logs: Sequence[Log]

    def context(self) -> dict[str, Any]:
        job, now_s = self.job, self.job.ended_s or time.time()
        progress = [stage.progress for stage in job.stages]
        logs = sorted(self.logs, key=lambda log: log.state not in ("failed", "lost"))
        timeline = charts.timeline(self.attempts, job.stages, now_s) if self.attempts else None
        return {
            "job": job,
            "now_s": now_s,
            "live": job.state in UNFINISHED,
            "findings": job.summary.findings if job.summary else findings(progress),
            "total": merge([each.figures for each in progress if each.figures]),
            "graph": charts.graph(job.steps, job.stages) if job.steps else None,
            "timeline": timeline,
            "attempts": self.attempts,
            "failed_attempts": [each for each in self.attempts if each.state in ("failed", "lost")],
            "logs": logs[:SHOWN_LOGS],
            "more_logs": len(logs) > SHOWN_LOGS,
        }


def _show_unprintable(value: Any) -> Any:
    return printable(value, one_line=False) if type(value) is str else value


def _timestamp(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(time_s))


def _number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}" if value.bit_length() < 1000 else "too large to show"
    return f"{value:,.0f}" if abs(value) < 2**53 and value.is_integer() else f"{value:,.6g}"


@cache
def templates(*more_folders: Path) -> Environment:
    environment = Environment(
        loader=FileSystemLoader([Path(__file__).with_name("templates"), *more_folders]),
        autoescape=True,
        finalize=_show_unprintable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        size=format_size,
        seconds=format_seconds,
        plural=plural,
        timestamp=_timestamp,
        number=_number,
        shorten=shorten,
        bins=charts.bins,
    )
    return environment


def standalone(job_report: JobReport) -> str:
    """Render the report as one self-contained HTML file, with no scripts."""
    style = (STATIC / "page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = templates().get_template("report.html")
    return page.render(job_report.context(), style=Markup(style), style_digest=digest)
