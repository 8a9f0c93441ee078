"""What a worker process prints, passed on to our standard error and kept for the attempt's log."""

import codecs
import os
from contextlib import suppress

from mapmill.spec.units import KB

# The beginning of a log is sent as it comes, and its end when the attempt is over.
_HEAD_BYTES = _TAIL_BYTES = 32 * KB
_READS_AT_ONCE = 32


class Capture:
    def __init__(self) -> None:
        self._reading, self.writing = os.pipe()
        os.set_blocking(self._reading, False)
        self.begin()

    def fileno(self) -> int:
        return self._reading

    def begin(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._seen_bytes, self._tail = 0, b""

    def drain(self, last: bool, echo: bool) -> str:
        """The text to add to the log."""
        head = b""
        for _ in range(_READS_AT_ONCE):
            try:
                if not (data := os.read(self._reading, 64 * KB)):
                    break
            except BlockingIOError:
                break
            if echo:
                with suppress(OSError), open(2, "wb", closefd=False) as errors:
                    errors.write(data)
            room = max(_HEAD_BYTES - self._seen_bytes, 0)
            head, self._tail = head + data[:room], (self._tail + data[room:])[-_TAIL_BYTES:]
            self._seen_bytes += len(data)
        if last:
            left_out = self._seen_bytes - _HEAD_BYTES - _TAIL_BYTES
            head += f"\n[{left_out:,} bytes left out]\n".encode() * (left_out > 0) + self._tail
        return self._decoder.decode(head, last)

    def close(self) -> None:
        os.close(self._reading)
