"""DuckDB SQL on every core, with no Python per record."""

import sys
from pathlib import Path

import duckdb

from benchmarks.peers.files import only_part

QUERIES = {
    "wordcount": """
        SELECT word, count(*)
        FROM (SELECT unnest(string_split(line, ' ')) AS word FROM lines)
        WHERE word <> ''
        GROUP BY word
    """,
}


def literal(path: Path) -> str:
    # Bound parameters would make DuckDB import pandas.
    return "'" + str(path).replace("'", "''") + "'"


def main(name: str, folder: str, output: str) -> None:
    duckdb.execute(f"""
        SET preserve_insertion_order = false;
        CREATE VIEW lines AS FROM read_csv(
            {literal(Path(folder, "*"))}, columns = {{'line': 'VARCHAR'}},
            auto_detect = false, header = false, delim = '\t', quote = '', escape = ''
        );
        COPY ({QUERIES[name]}) TO {literal(only_part(Path(output)))}
            (FORMAT csv, HEADER false, DELIMITER '\t', QUOTE '');
    """)


if __name__ == "__main__":
    main(*sys.argv[1:])
