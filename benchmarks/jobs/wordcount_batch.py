"""Count words without making a Python object of any of them."""

import pyarrow.compute as pc

import mapmill as mr


@mr.batch
def mapper(source, batch):
    words = pc.list_flatten(pc.ascii_split_whitespace(batch.column("line")))
    # Unlike str.split, Arrow gives an empty word for a blank line.
    yield words.filter(pc.cast(pc.binary_length(words), "bool")), 1


reducer = mr.sum
