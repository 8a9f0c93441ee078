"""Copy three columns of each order, in the types that `output_schema` declares."""

import pyarrow as pa

output_schema = {"customer": pa.int32(), "placed": pa.timestamp("ms"), "cents": pa.int32()}


def mapper(source, row):
    yield row["customer"], (row["placed"], row["cents"])
