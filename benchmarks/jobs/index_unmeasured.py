"""The inverted index with the gathering of figures switched off, to show what that costs."""

import index

from mapmill.shuffle.stats import ShuffleStats
from mapmill.task.metrics import MetricsRecorder, Stopwatch

Stopwatch.__enter__ = Stopwatch.__exit__ = MetricsRecorder.see_output = lambda *_: None
ShuffleStats.count_run = ShuffleStats.count_bytes = lambda *_: None

mapper, reducer = index.mapper, index.reducer
