"""Number the distinct keys of a column by hashing."""

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.keys.ordinals import normalize

_EQUAL_AS_STORED = (arrays.STR, arrays.BYTES, arrays.INT)
# Measured: about as many keys as Arrow's hash table holds within the CPU's own cache.
_CACHED_KEYS = 50_000
_BUCKETS = 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def distinct(keys: Column) -> tuple[Column, Numbers]:
    """The distinct keys, each spelt as it came first, and each row's number among them."""
    if keys.type in _EQUAL_AS_STORED:
        coded = keys.dictionary_encode()
        return coded.dictionary, arrays.to_numpy(coded.indices)
    coded = normalize(keys).dictionary_encode()
    codes = arrays.to_numpy(coded.indices)
    firsts = np.full(len(coded.dictionary), len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return arrays.take(keys, firsts), codes


def sample_of(keys: Column, count: int) -> Column:
    """Rows from all over, at no regular step that the data could share."""
    return arrays.take(keys, (np.arange(count) * _GOLDEN_RATIO % 1 * len(keys)).astype(np.int64))


def _buckets(keys: Column) -> Numbers:
    """Equal keys share a bucket. How evenly they spread changes only the speed."""
    buckets: Numbers
    if keys.type == arrays.INT:
        buckets = arrays.to_numpy(keys).astype(np.uint8)
    else:
        offsets = arrays.offsets_of(keys)
        lengths = np.diff(offsets).astype(np.uint8)
        data = arrays.data_of(keys) if offsets[-1] > offsets[0] else lengths
        buckets = data.take(offsets[1:] - (offsets[0] + 1), mode="clip") * (lengths > 0) + lengths
    return buckets % _BUCKETS


def distinct_of_many(keys: Column) -> tuple[Column, Numbers]:
    """As `distinct`, and twice as fast where few keys repeat, since each table stays small."""
    if keys.type not in _EQUAL_AS_STORED or len(keys) < 2 * _CACHED_KEYS:
        return distinct(keys)
    buckets = _buckets(keys)
    order = arrays.stable_order(buckets)
    codes, count, found = np.empty(len(keys), np.int32), 0, []
    for _, start, end in arrays.runs_of(buckets):
        some, numbers = distinct(arrays.take(keys, rows := order[start:end]))
        codes[rows] = numbers + count
        count += len(some)
        found.append(some)
    return values.concat(found), codes
