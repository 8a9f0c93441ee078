"""Live progress for a terminal or a notebook: a row for each stage, and the job's time left."""

import sys
import time
from dataclasses import dataclass

from mapmill.spec.failure import printable, shorten
from mapmill.spec.summary import Progress
from mapmill.spec.units import format_size

_ROWS = 8
_REFRESH_S = 0.1
_BAR_CELLS = 20


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _clock(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}".removeprefix("0:")


@dataclass
class _Row:
    progress: Progress
    started_s: float
    ended_s: float | None = None

    def text(self, now_s: float, label_width: int) -> str:
        at, ended = self.progress, self.ended_s is not None
        seconds = max((self.ended_s or now_s) - self.started_s, 1e-3)
        done_bytes = at.total_bytes if ended else at.done_bytes
        share = 1 if ended else at.share
        cells = int(share * _BAR_CELLS)
        left = f"{_clock(at.time_left.stage_s)} left" if at.time_left else ""
        if at.stage < 0 and share:
            left = f"{_clock(seconds * (1 - share) / share)} left"
        return (
            f"{self.label:{label_width}} {'━' * cells}{'·' * (_BAR_CELLS - cells)} {share:4.0%} "
            f"{f'{at.total_tasks if ended else at.done_tasks}/{at.total_tasks}':>7} "
            f"{'files' if at.stage < 0 else 'tasks'} "
            f"{format_size(done_bytes / seconds):>8}/s  {_clock(seconds) if ended else left}"
        )

    @property
    def label(self) -> str:
        return printable(shorten(self.progress.label, 32))


class _Terminal:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(
            console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._live.start()

    def show(self, text: str) -> None:
        from rich.text import Text

        self._live.update(Text(text, no_wrap=True), refresh=True)

    def close(self) -> None:
        self._live.stop()


class _Notebook:
    """Plain text in a display that is updated in place, which needs no widget extension."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython"].display.display(
            {"text/plain": ""}, raw=True, display_id=True
        )

    def show(self, text: str) -> None:
        self._handle.update({"text/plain": text}, raw=True)

    def close(self) -> None:
        pass


class ProgressDisplay:
    """A progress listener that draws the latest stages."""

    def __init__(self, enabled: bool | None = None) -> None:
        """By default it draws only in a notebook or on a terminal."""
        if enabled is None:
            enabled = in_notebook() or bool(sys.stderr and sys.stderr.isatty())
        self._enabled = enabled
        self._rows: list[_Row] = []
        self._shown_s = 0.0
        self._screen: _Terminal | _Notebook | None = None

    def update(self, progress: Progress) -> None:
        now_s, last = time.monotonic(), self._rows[-1] if self._rows else None
        if last and last.progress.stage == progress.stage:
            last.progress = progress
        elif last and last.ended_s is None:
            last.ended_s = now_s
        if progress.label and (not last or last.progress.stage != progress.stage):
            self._rows = [*self._rows[1 - _ROWS :], _Row(progress, now_s)]
        if not (self._enabled and self._rows):
            return
        if finished := progress.done_tasks == progress.total_tasks:
            self._rows[-1].ended_s = now_s
        if finished or now_s - self._shown_s >= _REFRESH_S:
            self._shown_s, width = now_s, max(len(row.label) for row in self._rows)
            self._screen = self._screen or (_Notebook() if in_notebook() else _Terminal())
            lines = [row.text(now_s, width) for row in self._rows]
            if progress.time_left:
                lines.append(printable(progress.time_left.describe(_clock)))
            self._screen.show("\n".join(lines))

    def close(self) -> None:
        if self._screen:
            self._screen.close()
            self._screen = None
