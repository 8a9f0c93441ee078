"""Each example against an answer worked out another way."""

import bz2
import json
import os
import random
import sqlite3
import subprocess
from collections import Counter
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import ROOT, cli, write

import mapmill as mr

BOOKS = sorted(map(str, (ROOT / "examples/data/books").iterdir()))


def example(name):
    return ROOT / "examples" / f"{name}.py"


def check(name, *arguments):
    assert "Nothing found" in cli("check", example(name), *arguments).stdout


def words_of(path):
    return [
        "".join(run) for letters, run in groupby(Path(path).read_text(), str.isalpha) if letters
    ]


def test_wikilinks():
    texts = ["[[Cat]] [[Dog|dogs]] [[Cat]]", "[[Cat#Diet]] &amp; [[ Émile ]]", ""]
    pages = "".join(
        f"<page><title>P{n}</title><revision><text>{text}</text></revision></page>"
        for n, text in enumerate(texts)
    )
    xml = f'<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/">{pages}</mediawiki>'
    dump = write("pages.xml.bz2", bz2.compress(xml.encode()))
    assert dict(mr.run(example("wikilinks"), dump).pairs()) == {"Cat": 2, "Dog": 1, "Émile": 1}


def test_wordcount():
    expected = Counter(word for book in BOOKS for word in words_of(book))
    assert dict(mr.run(example("wordcount"), BOOKS, split_size=300).pairs()) == expected
    check("wordcount", *BOOKS)


def test_grep():
    expected = subprocess.check_output(["grep", "-E", "r(ye|ain)", *BOOKS], text=True)
    found = cli("run", example("grep"), *BOOKS, "--param", "pattern=r(ye|ain)").stdout
    assert found.replace(".txt\t", ".txt:") == expected
    check("grep", *BOOKS, "--param", "pattern=rain")


def test_inverted_index():
    vocabulary = {book: {word.lower() for word in words_of(book)} for book in BOOKS}
    expected = {
        word: [book for book in BOOKS if word in vocabulary[book]]
        for word in set().union(*vocabulary.values())
    }
    assert dict(mr.run(example("inverted_index"), BOOKS, "index.jsonl").pairs()) == expected
    check("inverted_index", *BOOKS)


def test_sort():
    rng = random.Random(1)
    path = write(
        "in.txt",
        "".join("".join(rng.choices("ab\té Z", k=rng.randrange(6))) + "\n" for _ in range(5000)),
    )
    cli("run", example("sort"), path, "-o", "sorted.txt", "-r", 5, "--split-size", "4KB")
    assert Path("sorted.txt").read_bytes() == subprocess.check_output(
        ["sort", path], env={**os.environ, "LC_ALL": "C"}
    )
    check("sort", path)


def test_join():
    rng = np.random.default_rng(1)
    customers = pd.DataFrame({"id": range(40), "name": [f"shop; {at}" for at in range(40)]})
    orders = pd.DataFrame(
        {"order": range(500), "customer": rng.integers(50, size=500), "amount": rng.random(500)}
    )
    customers.to_csv("customers.csv", sep=";", index=False), orders.to_parquet("orders.parquet")
    result = mr.run(
        example("join"),
        {"customers": "customers.csv", "orders": "orders.parquet"},
        "joined.parquet",
        reducers=3,
    )
    expected = orders.merge(customers.rename(columns={"id": "customer"}), how="left")
    pd.testing.assert_frame_equal(
        pd.read_parquet("joined.parquet").sort_values("order", ignore_index=True), expected
    )
    assert result.counters == {"orders without a customer": expected["name"].isna().sum()}
    check("join", "--input", "customers=customers.csv", "--input", "orders=orders.parquet")


def test_sessions():
    rng = random.Random(1)
    clicks = [
        (f"u{rng.randrange(9)}", 1_700_000_000 + ts) for ts in rng.sample(range(250_000), 900)
    ]
    path = write(
        "clicks.jsonl",
        "".join(json.dumps({"user": user, "ts": ts, "url": "/"}) + "\n" for user, ts in clicks),
    )
    cli("run", example("sessions"), path, "-o", "out", "--output-format", "jsonl", "-r", 2)
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE clicks (user, ts)")
    database.executemany("INSERT INTO clicks VALUES (?, ?)", clicks)
    expected = database.execute("""
        WITH gaps AS (SELECT *, coalesce(ts - lag(ts) OVER (PARTITION BY user ORDER BY ts) > 1800, 0) AS gap FROM clicks),
        numbered AS (SELECT *, sum(gap) OVER (PARTITION BY user ORDER BY ts) AS session FROM gaps)
        SELECT 'day=' || date(min(ts), 'unixepoch'), user, min(ts), max(ts), count(*)
        FROM numbered GROUP BY user, session
    """)
    found = [
        (part.parent.name, *json.loads(line).values())
        for part in Path("out").glob("*/*")
        for line in part.read_text().splitlines()
    ]
    assert sorted(found) == sorted(expected)
    check("sessions", path)


def test_tfidf():
    counts = pd.DataFrame({book: Counter(map(str.lower, words_of(book))) for book in BOOKS})
    scores = (counts / counts.sum()).mul(np.log(len(BOOKS) / counts.count(axis=1)), axis=0)
    assert dict(mr.run(example("tfidf"), BOOKS).pairs()) == pytest.approx(
        scores.stack().dropna().to_dict()
    )
    check("tfidf", *BOOKS)


@pytest.mark.slow
def test_pagerank():
    links = np.random.default_rng(1).random((30, 30)) < 0.1
    links[np.arange(29), np.arange(1, 30)], links[29] = True, False
    path = write("links.txt", "".join(f"{page} {target}\n" for page, target in np.argwhere(links)))
    shares = links / np.maximum(links.sum(axis=1, keepdims=True), 1)
    exact = np.linalg.solve(np.eye(30) - 0.85 * shares.T, np.full(30, 0.15))
    ranks = dict(mr.run(example("pagerank"), path, params={"tolerance": 1e-7}, reducers=2).pairs())
    assert [ranks[str(page)] for page in range(30)] == pytest.approx(exact, abs=1e-5)
    check("pagerank", path)


@pytest.mark.slow
def test_kmeans():
    rng = np.random.default_rng(1)
    points = np.concatenate(
        [rng.normal(centre, 1, (200, 2)) for centre in ((0, 0), (9, 0), (0, 9))]
    )
    np.savetxt("points.txt", points)
    found = np.array(
        [
            centre
            for _, centre in mr.run(
                example("kmeans"), "points.txt", params={"k": 3}, split_size="9KB"
            ).pairs()
        ]
    )
    centres = np.array(sorted(map(tuple, points.tolist()), key=hash)[-3:])
    for _ in range(100):
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        centres = np.array([points[nearest == number].mean(axis=0) for number in range(3)])
    assert np.allclose(found, centres[::-1])
    check("kmeans", "points.txt", "--param", "k=3")


def test_minhash():
    rng = random.Random(1)
    originals = [[f"w{rng.randrange(5000)}" for _ in range(200)] for _ in range(60)]
    texts = (
        originals
        + [[*words[:-1], "changed"] for words in originals[:20]]
        + [words[:40] + words[:39:-1] for words in originals[:20]]
    )
    documents = [{"id": at, "text": " ".join(words)} for at, words in enumerate(texts)]
    lines = "".join(
        json.dumps(document) + "\n" for document in rng.sample(documents, len(documents))
    )
    cli(
        "run",
        example("minhash"),
        write("corpus.jsonl.zst", pa.compress(lines.encode(), "zstd", asbytes=True)),
        "-o",
        "unique.jsonl.zst",
    )
    runs = [set(zip(words, words[1:], words[2:], strict=False)) for words in texts]
    expected = [
        document
        for at, document in enumerate(documents)
        if all(len(runs[at] & other) / len(runs[at] | other) < 0.7 for other in runs[:at])
    ]
    assert (
        list(map(json.loads, pa.input_stream("unique.jsonl.zst").read().splitlines())) == expected
    )
    assert len(expected) == 80
    check("minhash", "corpus.jsonl.zst")
