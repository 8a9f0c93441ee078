"""Jobs that must give the same output, byte for byte, wherever they run."""

import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from support import cli, job_file, tree, write

PIPELINE = """
    import mapmill as mr
    import helper

    def parse(source, line):
        mr.increment("lines")
        for word in line.split():
            yield helper.key_of(word), (hash(word) % 7, int(mr.param("n")) // (len(line) - 3))

    def listed(key, values):
        yield key, list(values)

    def sizes(key, values):
        yield "all", len(values)

    def shares(key, values):
        yield (len(values) / mr.side("total")["all"], open(mr.file("side.txt")).read()), (key, values[:3])

    job = mr.Job(
        mr.Step(parse, reducer=listed, reducers=2, name="groups"),
        mr.Step(sizes, reducer=mr.sum, reducers=1, name="total"),
        mr.Step(shares, input="groups", side="total", total_order=True, descending=True, reducers=1),
    )
"""
TYPED_KEYS = """
    from datetime import date, datetime
    from decimal import Decimal
    from uuid import UUID
    from zoneinfo import ZoneInfo

    import mapmill as mr

    def mapper(source, line):
        n = len(line)
        at = datetime(2024, 11, 3, 1, n, tzinfo=ZoneInfo("America/New_York"))
        for key in (date(2024, 1, n), at, Decimal(n) / 10, (UUID(int=n), at - at)):
            yield key, (1, n)

    job = mr.Job(
        mr.Step(mapper, reducer=mr.sum, reducers=2),
        mr.Step(reducer=mr.top(1, key=lambda totals: totals[1]), reducers=1),
    )
"""
NAMED = """
    import mapmill as mr

    job = mr.Job(
        mr.Step(lambda source, line: [("line", line)], input="lines", name="first"),
        mr.Step(lambda source, row: [("row", row["note"])], input="rows", name="second"),
        mr.Step(reducer=lambda key, values: [(key, list(values))], input=["first", "second"], reducers=1),
    )
"""
TABLE = """
    def mapper(source, row):
        yield None, {"twice": 2 * int(row["n"]), "note": row["note"]}
"""
COPY = """
    def mapper(source, row):
        yield None, row
"""
KEPT_TYPES = """
    import mapmill as mr

    output_columns = ("shop", "cents")
    reducer, reducers = mr.sum, 2

    def mapper(source, row):
        yield row["shop"], row["cents"]
"""
OWN_FORMAT = """
    def input_format(source, stream):
        return stream.read().decode().split()

    def mapper(source, word):
        yield word, 1
"""
FILTER = """
    import os
    import mapmill as mr

    def judge(source, line):
        mr.increment("judged")
        yield " " in line, line

    def clean(ok, line):
        mr.increment("cleaned")
        if ok:
            yield None, {"text": line}

    def rejected(ok, line):
        assert not os.path.exists(mr.param("stop", "stop"))
        if not ok:
            yield line, len(line)

    job = mr.Job(
        mr.Step(judge, name="judged"),
        mr.Step(clean, input="judged", name="clean"),
        mr.Step(rejected, reducer=mr.sum, input="judged", name="rejected"),
        outputs=["clean", "rejected"],
    )
"""
PARTITIONED = """
    partition_by = ["note"]

    def mapper(source, row):
        yield None, row
        yield None, row
"""
CONCURRENT = """
    import asyncio, threading
    import mapmill as mr

    @mr.once
    def first_two():
        return threading.Barrier(2), iter(range(2))

    def words(source, line):
        barrier, turns = first_two()
        if source.endswith("a.txt") and next(turns, None) is not None:
            barrier.wait(20)
        mr.increment("lines")
        assert line != "bad"
        for word in line.split():
            yield word, len(line)

    async def measured(word, lengths):
        await asyncio.sleep(0.01 / len(lengths))
        mr.increment("words")
        return [(word, lengths)]

    job = mr.Job(
        mr.Step(words, reducer=lambda word, lengths: [(word, list(lengths))], concurrency=60),
        mr.Step(measured, concurrency=4),
    )
"""


def check(run, folder):
    """`run(job, arguments, output)` runs one job, whose output is compared with a local run's."""
    at = Path(folder)
    write(
        at / "helper.py", "def key_of(word): return {'1': 1, '1.0': 1.0, '-': None}.get(word, word)"
    )
    (
        write(at / "in/a.txt", "1 é 1.0 - b\nbad\n" + "b 1 b c\n" * 50),
        write(at / "in/b.gz", gzip.compress(b"- b c\n")),
    )
    side = write(at / "side.txt", "side")
    table = write(at / "table.csv", 'n;note\n1;"two\nlines"\n2;=x\n')
    pq.write_to_dataset(pa.table({"n": [1, 2], "k": ["a/b", None]}), at / "lake", ["k"])
    array = write(at / "array.json", '[{"n": 3},\n {"n": 4}]')
    narrow = pa.schema({"shop": pa.int16(), "cents": pa.int8()})
    sales = pa.table({"shop": [1, 1, 2, 3, 4], "cents": [100, 100, 1, 1, 1]}, narrow)
    pq.write_table(sales, at / "sales.parquet")
    cases = {
        "kept": (KEPT_TYPES, [at / "sales.parquet", "--output-format", "parquet"]),
        "readers": (COPY, [at / "lake", array]),
        "function": (OWN_FORMAT, [at / "in"]),
        "pipeline": (
            PIPELINE,
            [at / "in", "--param", "n=60", "--file", side, "--skip-bad-records", 1],
        ),
        "in-flight": (CONCURRENT, [at / "in", "--skip-bad-records", 1]),
        "keys": (TYPED_KEYS, [at / "in"]),
        "named": (NAMED, ["--input", f"lines={at}/in", "--input", f"rows={table}", "--limit", 3]),
        "outputs": (FILTER, [at / "in", "--output-format", "csv"]),
        "partitioned": (PARTITIONED, [table, "--output-format", "parquet", "--part-size", 1]),
        "typed-parts": (
            COPY,
            [at / "sales.parquet", "--output-format", "parquet", "--part-size", 1],
        ),
        "json-array": (TABLE, [table, "--output-format", "json"]),
        "table": (TABLE, [table, "--output-format", "parquet"]),
    }
    for name, (code, arguments) in cases.items():
        job, arguments = job_file(code, at / f"{name}.py"), list(map(str, arguments))
        cli("run", job, *arguments, "-o", at / f"{name}-expected")
        run(job, arguments, str(at / f"{name}-out"))
        expected = tree(at / f"{name}-expected")
        assert tree(at / f"{name}-out") == expected and len(expected) > 1
