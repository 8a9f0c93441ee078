"""Jobs that an earlier version pickled, as a server stores them."""

from support import ROOT, pairs_of, write

from mapmill.job.loader import unpickle

# Pickled by 0.3.0. It holds no bytecode, so any Python can load it:
#   Step(command(["tr", " ", "\n"]), command("cat"), command("uniq"), name="words"),
#   Step(command(sed, partition_fields=1), reducer=top(2)),  # The key is a word's first letter.
#   Step(reducer=count),
STORED = ROOT / "tests/stored/job-v1.pickle"


def test_a_stored_job_of_commands_and_built_in_reducers_runs():
    assert b"mapmill.job.command" in STORED.read_bytes()
    words = write("words.txt", "ant bee ant\nape asp bee\ncat\n")
    counts = pairs_of(unpickle(STORED.read_bytes()), words)
    assert sorted(counts) == [(b"a", 2), (b"b", 1), (b"c", 1)]
