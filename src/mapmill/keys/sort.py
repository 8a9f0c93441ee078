"""Sort ordinals, stably, and find the runs of equal ones."""

import os

import numpy as np
import pyarrow.compute as pc

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.keys.ordinals import ordinals

_LEADING_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)


def sort_keys(keys: Column, descending: bool) -> tuple[Numbers, Numbers]:
    """As `sort_ordinals`. Among themselves, strings are in their ordinals' order already."""
    plain = keys.type in (arrays.STR, arrays.BYTES) and not descending
    return sort_ordinals(keys.view(arrays.BYTES) if plain else ordinals(keys, descending))


def sort_ordinals(strings: Column) -> tuple[Numbers, Numbers]:
    """The rows in order, and the places in that order where a new key begins.

    numpy sorts integers with vector instructions, many times as fast as any library sorts strings.
    So each row becomes one integer, its first bytes above its row number, and only the rows that
    tie on those bytes are compared as strings.
    """
    count = len(strings)
    row_mask = np.uint64((1 << count.bit_length()) - 1)
    packed = _first_differing_bytes(strings)
    packed &= ~row_mask
    packed |= np.arange(count, dtype=np.uint64)
    packed.sort()
    order = (packed & row_mask).view(np.int64)
    packed &= ~row_mask
    repeats = np.zeros(count, bool)
    np.equal(packed[1:], packed[:-1], out=repeats[1:])
    if repeats.any():
        _settle_ties(strings, order, repeats)
    return order, np.flatnonzero(~repeats)


def _first_differing_bytes(strings: Column) -> Numbers:
    """Eight bytes of each row, from the first position at which any two rows differ."""
    ends = pc.min_max(strings)
    shared = len(os.path.commonprefix([ends["min"].as_py(), ends["max"].as_py()]))  # noqa: RUF071
    offsets = arrays.offsets_of(strings)
    padded = np.concatenate([arrays.data_of(strings), np.zeros(8, np.uint8)])
    windows: Numbers = np.ndarray(len(padded) - 7, ">u8", padded, strides=(1,))
    words: Numbers = windows[offsets[:-1] + (shared - offsets[0])].astype(np.uint64)
    words &= _LEADING_BYTES[np.minimum(np.diff(offsets) - shared, 8)]
    return words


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
