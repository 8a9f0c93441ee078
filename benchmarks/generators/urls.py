"""One short list of URLs, in each form that a small input takes, and one of names."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# As in `benchmarks.jobs.sleeping`. It does not grow with the scale, since the input must be small.
_URLS = 160


def urls(folder: Path, rng: np.random.Generator, scale: float) -> None:
    found = [f"http://a/{number}" for number in rng.permutation(_URLS)]
    text = "".join(f"{url}\n" for url in found)
    (folder / "urls.txt").write_text(text)
    (folder / "urls.txt.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "urls.csv").write_text(f"url\n{text}")
    (folder / "urls.json").write_text(json.dumps(found))
    (folder / "many.txt").write_text(text * 1000)
    (folder / "one.txt").write_text(" ".join(found))
    pq.write_table(pa.table({"url": found}), folder / "urls.parquet")
    with zipfile.ZipFile(folder / "urls.zip", "w") as archive:
        for number, url in enumerate(found):
            archive.writestr(f"{number}.txt", url)


def names(folder: Path, rng: np.random.Generator, scale: float) -> None:
    """2,000 at any scale, since their benchmark has a fixed ideal time."""
    (folder / "names.txt").write_text("".join(f"item-{n}\n" for n in rng.permutation(2000)))
