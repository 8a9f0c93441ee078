"""Find the distinct keys of a column by hashing, and sort keys stably."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mapmill.columns import arrays, objects, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.keys.normalized import normalize

_EQUAL_AS_STORED = (arrays.STR, arrays.BYTES, arrays.INT)
# Measured: about as many keys as Arrow's hash table holds within the CPU's own cache.
_CACHED_KEYS = 50_000
_BUCKETS = 16
# Multiples of this, modulo 2**64, are spread evenly in any period: 2**64 over the golden ratio.
SPREAD = np.uint64(0x9E3779B97F4A7C15)
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Rows. A small sample holds few repeats even where each key comes several times.
_WORTH_SAMPLING, _SAMPLED, _NEARLY_ALL = 8192, 2048, 2000


def _as_integers(keys: Column) -> Column:
    """A typed column of dates or times as integers that compare alike. Others stay as they are."""
    if not (pa.types.is_temporal(keys.type) and len(keys)):
        return keys
    return arrays.from_numpy(objects.numbers_of(keys).astype(np.int64, copy=False))


def _equal_as_stored(keys: Column) -> bool:
    return keys.type in _EQUAL_AS_STORED or pa.types.is_temporal(keys.type)


def distinct(keys: Column) -> tuple[Column, Numbers]:
    """The distinct keys, each in its first form, and each row's number among them."""
    if _equal_as_stored(keys):
        coded = keys.dictionary_encode()
        return coded.dictionary, arrays.to_numpy(coded.indices)
    count, codes = _numbered(keys)
    firsts = np.full(count, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return arrays.take(keys, firsts), codes


def _numbered(keys: Column) -> tuple[int, Numbers]:
    """How many keys differ, and each row's number among them, in order of first appearance."""
    if not values.is_tuples(keys):
        found, codes = distinct(keys if _equal_as_stored(keys) else normalize(keys))
        return len(found), codes
    # Hashing item by item is several times as fast as joining the items into normalized keys.
    first, *others = values.fields(keys)
    count, codes = _numbered(first)
    for items in others:
        if count < len(keys):
            item_count, item_codes = _numbered(items)
            both = codes.astype(np.int64) * item_count + item_codes
            count, codes = _numbered(arrays.from_numpy(both))
    return count, codes


def sample_of(keys: Column, count: int) -> Column:
    """Rows from the whole column, at uneven steps so that periodic data cannot bias them."""
    return arrays.take(keys, (np.arange(count) * _GOLDEN_RATIO % 1 * len(keys)).astype(np.int64))


def _buckets(keys: Column) -> Numbers:
    """Equal keys share a bucket. How evenly they spread changes only the speed."""
    buckets: Numbers
    keys = _as_integers(keys)
    if keys.type == arrays.INT:
        # The product's high bits also spread round numbers, such as whole seconds.
        buckets = (arrays.to_numpy(keys).view(np.uint64) * SPREAD >> 56).astype(np.uint8)
    else:
        offsets = arrays.offsets_of(keys)
        lengths = np.diff(offsets).astype(np.uint8)
        data = arrays.data_of(keys) if offsets[-1] > offsets[0] else lengths
        buckets = data.take(offsets[1:] - (offsets[0] + 1), mode="clip") * (lengths > 0) + lengths
    return buckets % _BUCKETS


def distinct_of_many(keys: Column) -> tuple[Column, Numbers]:
    """As `distinct`, and twice as fast where few keys repeat, since each table stays small."""
    if not _equal_as_stored(keys) or len(keys) < 2 * _CACHED_KEYS:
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


def sort_keys(keys: Column, descending: bool) -> tuple[Numbers, Numbers]:
    """As `sort_normalized`. If a sample shows repeats, only the distinct keys are sorted."""
    if len(keys) < _WORTH_SAMPLING or len(distinct(sample_of(keys, _SAMPLED))[0]) > _NEARLY_ALL:
        return _sort_each(keys, descending)
    found, codes = distinct(keys)
    ranks = arrays.inverse(_sort_each(found, descending)[0])[codes]
    return arrays.stable_order(ranks), arrays.starts_from(np.bincount(ranks))[:-1]


def _sort_each(keys: Column, descending: bool) -> tuple[Numbers, Numbers]:
    """A column of only strings, integers or times is sorted without normalizing it."""
    keys = _as_integers(keys)
    if keys.type == arrays.INT and len(keys):
        numbers = ~arrays.to_numpy(keys) if descending else arrays.to_numpy(keys)
        least = numbers.min()
        if (bits := (int(numbers.max()) - int(least)).bit_length()) + len(keys).bit_length() < 64:
            order, repeats = _sort_words((numbers - least).view(np.uint64) << 63 - bits)
            return order, np.flatnonzero(~repeats)
    plain = keys.type in (arrays.STR, arrays.BYTES) and not descending
    return sort_normalized(keys.view(arrays.BYTES) if plain else normalize(keys, descending))


def sort_normalized(strings: Column) -> tuple[Numbers, Numbers]:
    """The rows in order, and the places in that order where a new key begins.

    numpy sorts integers with vector instructions, many times as fast as any library sorts strings.
    So each row becomes one integer, its first bytes above its row number, and only the rows that
    tie on those bytes are compared as strings.
    """
    ends = pc.min_max(strings)
    shared = len(os.path.commonprefix([ends["min"].as_py(), ends["max"].as_py()]))  # noqa: RUF071
    lengths = np.diff(arrays.offsets_of(strings)) - shared
    order, repeats = _sort_words(arrays.Words(strings).at(shared, lengths))
    if repeats.any():
        _break_ties(strings, order, repeats)
    return order, np.flatnonzero(~repeats)


def _sort_words(words: Numbers) -> tuple[Numbers, Numbers]:
    """Sort by the high bits. Return the order, and which places tie with the one before."""
    count = len(words)
    row_mask = np.uint64((1 << count.bit_length()) - 1)
    words &= ~row_mask
    words |= np.arange(count, dtype=np.uint64)
    words.sort()
    order = (words & row_mask).view(np.int64)
    words &= ~row_mask
    repeats = np.zeros(count, bool)
    np.equal(words[1:], words[:-1], out=repeats[1:])
    return order, repeats


def _break_ties(strings: Column, order: Numbers, repeats: Numbers) -> None:
    tied = np.flatnonzero(repeats | np.roll(repeats, -1))
    rows = order[tied]
    coded = arrays.take(strings, rows).dictionary_encode()
    if len(coded.dictionary) == len(tied) - np.count_nonzero(repeats):
        return  # Every tie is between equal keys.
    places = arrays.inverse(arrays.to_numpy(pc.sort_indices(coded.dictionary)))
    ranks = places[arrays.to_numpy(coded.indices)]
    tie_order = arrays.stable_order(ranks)
    order[tied] = rows[tie_order]
    repeats[tied[1:]] = np.diff(ranks[tie_order]) == 0
