"""Made-up text with the word lengths, word frequencies and line lengths of English books."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from benchmarks.generators.columns import as_bytes, chunks, joined, strings, weighted

LETTERS = b"etaoinshrdlcumwfgypbvkjxqz"
CANDIDATE_WORDS = 2_000_000
# These two are fitted so that 43 M words take 270 MB and 0.7 M of them are distinct.
TAIL_RANK = 52_000
LETTERS_PER_LOG_RANK = 0.555
LINE_BYTES = 70
PARAGRAPH_WORDS = 50


def vocabulary(rng: Generator) -> pa.Array:
    """Return distinct words, the frequent and short ones first."""
    ranks = np.arange(1, CANDIDATE_WORDS + 1)
    # The first words are much of any text: chance in their lengths would change its size.
    spread = np.where(ranks > 100, rng.normal(1, 0.25, len(ranks)), 1)
    lengths = np.maximum(2, np.rint((2 + LETTERS_PER_LOG_RANK * np.log(ranks)) * spread)).astype(
        int
    )
    letters = weighted(rng, 1 / np.arange(4, 4 + len(LETTERS)))(lengths.sum())
    words = strings(np.frombuffer(LETTERS, np.uint8)[letters], lengths)
    for share, variant in (
        (0.01, pc.replace_substring(words, "e", "é")),
        (0.15, pc.ascii_capitalize(words)),
        (0.15, joined(words, ",")),
        (0.08, joined(words, ".")),
    ):
        words = pc.if_else((rng.random(len(ranks)) < share) & (ranks > 100), variant, words)
    return pc.unique(words)


class English:
    """A source of text over one vocabulary."""

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        self._vocabulary = vocabulary(rng)
        # Zipf's law, falling off faster among rare words as it does in large corpora.
        ranks = np.arange(1, len(self._vocabulary) + 1)
        self._draw = weighted(rng, 1 / (ranks + 0.7) / (1 + ranks / TAIL_RANK))

    def words(self, count: int) -> pa.Array:
        return self._vocabulary.take(self._draw(count))

    def prose(self, word_count: int) -> Iterator[bytes]:
        """Yield blocks of wrapped lines, with a blank line between paragraphs."""
        for rows in chunks(word_count):
            words = self.words(len(rows))
            ends = np.cumsum(pc.binary_length(words).to_numpy() + 1)
            breaks = np.diff(ends // LINE_BYTES, append=-1).astype(bool).astype(int)
            breaks[self._rng.random(len(rows)) < 1 / PARAGRAPH_WORDS] = 2
            yield as_bytes(words, pa.array([" ", "\n", "\n\n"]).take(breaks))
