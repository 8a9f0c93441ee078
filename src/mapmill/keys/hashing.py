"""Hash partitioning, which gives the same result in every process and on every architecture.

What is hashed is the normalized key without its first and last byte, which for a string without NUL
is the string itself. Shuffle files depend on this, so a change needs a new version of Mapmill.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.keys.normalized import normalize

# An odd factor for each eight bytes. Beyond these, a call to xxhash for each key is quicker.
_FACTORS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xA0761D6478BD642F], np.uint64
)


def _mixed(words: Numbers, factor: np.uint64) -> Numbers:
    words ^= words >> 32
    words *= factor
    words ^= words >> 29
    return words


def hash_partitions(keys: Column, partitions: int) -> Numbers:
    if partitions == 1:
        return np.zeros(len(keys), np.int64)
    plain = keys.type in (arrays.STR, arrays.BYTES) and arrays.data_of(keys).all()
    strings, trim = (keys, 0) if plain else (normalize(keys), 1)
    words, lengths = arrays.Words(strings), np.diff(arrays.offsets_of(strings)) - 2 * trim
    hashes = _mixed(words.at(trim, lengths), _FACTORS[0])
    for number, factor in enumerate(_FACTORS[1:], 1):
        rows = np.flatnonzero(lengths > 8 * number)
        hashes[rows] += _mixed(
            words.at(trim + 8 * number, lengths[rows] - 8 * number, rows), factor
        )
    if len(rows := np.flatnonzero(lengths > 8 * len(_FACTORS))):
        long = arrays.take(strings.view(arrays.BYTES), rows).to_pylist()
        long = [string[1:-1] for string in long] if trim else long
        hashes[rows] = np.fromiter(map(xxh3_64_intdigest, long), np.uint64, len(rows))
    return ((_mixed(hashes, _FACTORS[1]) >> 32) * np.uint64(partitions) >> 32).view(np.int64)
