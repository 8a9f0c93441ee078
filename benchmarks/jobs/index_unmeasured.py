"""The inverted index with the gathering of figures switched off, to show what that costs."""

import index

from mapmill.shuffle.census import Census
from mapmill.worker.gauges import Gauges, Stopwatch

Stopwatch.__enter__ = Stopwatch.__exit__ = Gauges.see_output = lambda *_: None
Census.count_run = Census.count_bytes = lambda *_: None

mapper, reducer = index.mapper, index.reducer
