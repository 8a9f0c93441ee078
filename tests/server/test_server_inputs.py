"""Named inputs and `--limit` in a server's jobs."""

from pathlib import Path

import pytest
from conformance import NAMED
from support import job_file, write

pytestmark = pytest.mark.slow


def test_uploads_and_results_are_named_and_limited(user):
    copy = job_file("def mapper(source, line): yield None, line", "copy_lines.py")
    earlier = user.finished(copy, write("lines.txt", "a\nb\nc\n")).id
    rows = write("rows.csv", "n,note\n1,x\n2,y\nbad\n")
    inputs = ["--input", f"lines=job:{earlier}", "--input", f"rows={rows}"]
    done = user.json("run", job_file(NAMED), *inputs, "--limit", 2, "--on", "server", "-o", "o.txt")
    assert Path("o.txt").read_text().replace(" ", "") == 'line\t["a","b"]\nrow\t["x","y"]\n'
    assert done["input_records"] == 4
