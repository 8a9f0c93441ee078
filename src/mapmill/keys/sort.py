"""Sort ordinals, stably, and find the runs of equal ones."""

import os

import numpy as np
import pyarrow.compute as pc

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.keys.distinct import distinct, sample_of
from mapmill.keys.ordinals import normalize

# Rows. A small sample holds few repeats even where each key comes several times.
_WORTH_SAMPLING, _SAMPLED, _NEARLY_ALL = 8192, 2048, 2000


def sort_keys(keys: Column, descending: bool) -> tuple[Numbers, Numbers]:
    """As `sort_ordinals`. Where a sample shows that keys repeat, only the distinct are sorted."""
    if len(keys) < _WORTH_SAMPLING or len(distinct(sample_of(keys, _SAMPLED))[0]) > _NEARLY_ALL:
        return _sort_each(keys, descending)
    found, codes = distinct(keys)
    ranks = arrays.inverse(_sort_each(found, descending)[0])[codes]
    return arrays.stable_order(ranks), arrays.starts_from(np.bincount(ranks))[:-1]


def _sort_each(keys: Column, descending: bool) -> tuple[Numbers, Numbers]:
    """Among themselves, strings and integers need no ordinals."""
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
        _settle_ties(strings, order, repeats)
    return order, np.flatnonzero(~repeats)


def _sort_words(words: Numbers) -> tuple[Numbers, Numbers]:
    """By the bits that leave room for a row's number; and which places repeat the one before."""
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


def _settle_ties(strings: Column, order: Numbers, repeats: Numbers) -> None:
    tied = np.flatnonzero(repeats | np.roll(repeats, -1))
    rows = order[tied]
    coded = arrays.take(strings, rows).dictionary_encode()
    if len(coded.dictionary) == len(tied) - np.count_nonzero(repeats):
        return  # Every tie is between equal keys.
    places = arrays.inverse(arrays.to_numpy(pc.sort_indices(coded.dictionary)))
    ranks = places[arrays.to_numpy(coded.indices)]
    settled = arrays.stable_order(ranks)
    order[tied] = rows[settled]
    repeats[tied[1:]] = np.diff(ranks[settled]) == 0
