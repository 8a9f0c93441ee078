"""Generate each data set once and keep it."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engines import ROOT


@dataclass(frozen=True)
class Dataset:
    generator: str
    scale: float = 1.0


@dataclass(frozen=True)
class DataCache:
    """A folder of data sets, named by generator, seed and scale. Any that is there is complete."""

    folder: Path
    seed: int
    scale: float

    def fetch(self, dataset: Dataset) -> Path:
        scale = f"{self.scale * dataset.scale:g}"
        path = self.folder / f"{dataset.generator}-seed{self.seed}-scale{scale}"
        if path.exists():
            return path
        print(f"generating {path.name}", file=sys.stderr)
        with self.scratch() as scratch:
            draft = Path(scratch, path.name)
            draft.mkdir()
            # In a process of its own: if the harness mapped numpy and Arrow, it would take a
            # share of their pages out of the PSS of the programs that it measures.
            arguments = [dataset.generator, str(self.seed), scale, str(draft)]
            command = [sys.executable, "-m", "benchmarks.generators", *arguments]
            subprocess.run(command, cwd=ROOT, check=True)
            draft.rename(path)
        return path

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Make a temporary folder on the same disk as the data."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="scratch-", dir=self.folder)
