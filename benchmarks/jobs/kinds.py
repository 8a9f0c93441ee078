"""One job for each kind of key and value. A record has two numbers: `a`, and the skewed `b`."""

from dataclasses import dataclass

import mapmill as mr


@dataclass
class Visit:
    page: int
    seconds: float


def _array(a):
    import numpy

    return numpy.array([a, a + 1.0, 0.5])


KINDS = {
    "plain": lambda a, b: (b, a),
    "tuple-keys": lambda a, b: ((b, str(a % 3)), a),
    "float-keys": lambda a, b: (b / 8, a),
    "bytes-keys": lambda a, b: (b"%d" % b, a),
    "mixed-keys": lambda a, b: ((b, str(b), (b, None), b + 0.5)[b % 4], a),
    "long-keys": lambda a, b: (f"{b:0200}", a),
    "non-ascii-keys": lambda a, b: (f"ключ-{b}-鍵", a),
    "dict-values": lambda a, b: (b, {"page": a, "tag": "x"}),
    "list-values": lambda a, b: (b, [a, b, 1]),
    "dataclass-values": lambda a, b: (b, Visit(a, 0.5)),
    "numpy-values": lambda a, b: (b, _array(a)),
    "1MB-values": lambda a, b: (a % 50, bytes(2**20) if (a + b) % 3000 == 0 else b""),
    "distinct-keys": lambda a, b: (a << 32 | b, 1),
    "half-in-one-key": lambda a, b: (b if a % 2 else -1, a),
}


def mapper_of(kind):
    pair_of = KINDS.get(kind, KINDS["plain"])

    def mapper(source, record):
        a, b = record.split() if type(record) is str else (record["a"], record["b"])
        yield pair_of(int(a), int(b))

    return mapper


def reducer(key, values):
    yield ascii(key)[-24:], sum(1 for _ in values)


def first(key, values):
    yield key, next(iter(values))


KIND = mr.param("kind", "plain")
job = mr.Step(
    mapper_of(KIND),
    reducer=first if KIND == "sort-values" else reducer,
    sort_values=KIND == "sort-values",
)
