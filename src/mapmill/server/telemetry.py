"""Logs as JSON lines, and Prometheus metrics. Neither holds a token, a URL or a user's data."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUILTIN_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _BUILTIN_FIELDS},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("mapmill").setLevel(logging.INFO)


class ServerMetrics:
    """The Prometheus metrics that `/metrics` serves."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        opts: dict[str, Any] = {"namespace": "mapmill", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        self.requests = Histogram(
            "request_seconds", "Time to answer", ["method", "route", "status"], **opts
        )
        self.jobs_ended = Counter("jobs_ended", "Runs that have ended", ["state"], **opts)
        self.jobs = Gauge("jobs", "Jobs that have not ended", ["state"], **opts)
        self.slots = Gauge("worker_slots", "Slots of workers", ["state"], **opts)
        self.leading = Gauge("leading", "1 on the leader, 0 on a standby", **opts)
