"""How one worker divides its memory."""

from dataclasses import dataclass

from mapmill.spec.units import MB

# Runs merged at once. Each holds one block in memory.
MERGE_FAN_IN = 16


@dataclass(frozen=True)
class MemoryLimits:
    """The sizes of a task's buffers, and where it spills what does not fit."""

    # What a task gathers before it sorts and writes. Working on it takes a few times as much.
    buffer_bytes: int
    # The folder for spill files.
    scratch: str

    @property
    def block_bytes(self) -> int:
        """The unit of reading and merging."""
        return max(min(self.buffer_bytes // MERGE_FAN_IN, 4 * MB), 1)

    @property
    def batch_bytes(self) -> int:
        """The most that is held as Python objects at once. More falls out of the CPU's cache."""
        return min(self.block_bytes, MB)
