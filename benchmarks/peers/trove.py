"""datatrove's reader, filter and writer on every core, for the job `clean`."""

import os
import sys
from pathlib import Path
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.filters import LambdaFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

from benchmarks.jobs.clean import word_count
from benchmarks.peers.files import input_files


def is_kept(doc: Any) -> bool:
    doc.metadata["words"] = word_count(doc.text)
    return doc.metadata["words"] > 0


if __name__ == "__main__":
    _, folder, output = sys.argv[1:]
    steps = [
        JsonlReader(folder, add_file_path=False),
        LambdaFilter(is_kept),
        JsonlWriter(output, "part-${rank}.jsonl.gz", expand_metadata=True),
    ]
    tasks, logs = len(input_files(Path(folder))), f"{output}-logs"
    LocalPipelineExecutor(steps, tasks, os.cpu_count(), logs, start_method="fork").run()
