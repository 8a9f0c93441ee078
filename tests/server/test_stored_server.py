"""What a released server stored opens whole."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from servers import Server
from support import ROOT, write


def test_a_data_folder_of_version_1(start):
    data = Path(shutil.copytree(ROOT / "tests/stored/server-v1", "data"))
    with closing(sqlite3.connect(data / "mapmill.db")) as database:
        database.executescript((data / "mapmill.sql").read_text())
    user = Server(start, data=data).launch().user()
    assert user.client.job("e944ce60c9be").state == "succeeded"
    user.cli("results", "e944ce60c9be", "-o", "out")
    assert Path("out/part-00000.txt").read_text() == "a\t2\nb\t1\n"
    assert sorted(file["name"] for file in user.json("files")) == ["in.txt", "job.py"]
    write("lines.py", "def mapper(source, line): yield line, 1")
    job = user.finished("lines.py", "file:563269adf363")
    user.cli("results", job.id, "-o", "again")
    assert Path("again/part-00000.txt").read_text() == "a b a\t1\n"
