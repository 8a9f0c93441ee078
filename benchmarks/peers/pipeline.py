"""The word count in awk as a shell pipeline."""

import subprocess
import sys
from pathlib import Path

from benchmarks.engines import AWK_MAP, AWK_SUM
from benchmarks.peers.files import only_part

if __name__ == "__main__":
    _, folder, output = sys.argv[1:]
    script = f'cat "$1"/* | {AWK_MAP} | LC_ALL=C sort -S 4G | {AWK_SUM} > "$2"'
    subprocess.run(["sh", "-c", script, "sh", folder, only_part(Path(output))], check=True)
