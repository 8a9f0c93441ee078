"""Fill a folder with one data set."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.generators import everyday, records, tables, texts, urls

GENERATORS = {
    "books": texts.books,
    "corpus": texts.corpus,
    "documents": texts.documents,
    "archive": texts.archive,
    "archive-gzip": texts.archive_gzip,
    "notes": texts.notes,
    "notes-joined": texts.notes_joined,
    "short-texts": texts.short_texts,
    "random-lines": records.random_lines,
    "numbered-lines": records.numbered_lines,
    "distinct-keys": records.distinct_keys,
    "clicks": records.clicks,
    "shop": records.shop,
    "edges": records.edges,
    "web-corpus": everyday.web_corpus,
    "web-logs": everyday.web_logs,
    "web-corpus-zstd": partial(everyday.converted, everyday.web_corpus, "zstd"),
    "web-corpus-parquet": partial(everyday.converted, everyday.web_corpus, "parquet"),
    "web-logs-zstd": partial(everyday.converted, everyday.web_logs, "zstd"),
    "orders": everyday.orders,
    "sales": everyday.sales,
    "urls": urls.urls,
    "names": urls.names,
    "daily-logs": tables.daily_logs,
    **{f"visits-{form}": partial(tables.visits, form) for form in tables.VISITS_FORMS},
    **{f"edges-{ending}": partial(tables.edges_as, ending) for ending in tables.ENDINGS},
}

if __name__ == "__main__":
    name, seed, scale, folder = sys.argv[1:]
    GENERATORS[name](Path(folder), np.random.default_rng(int(seed)), float(scale))
