"""Word count with the monitor thread left asleep, to show what sampling costs."""

from contextlib import nullcontext

import wordcount

from mapmill.task.monitor import Monitor

Monitor.calling = lambda *_: nullcontext()

mapper, reducer = wordcount.mapper, wordcount.reducer
