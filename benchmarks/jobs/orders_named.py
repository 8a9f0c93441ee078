"""Copy three columns of each order, which keep the types that they have in the input."""

output_columns = ("customer", "placed", "cents")


def mapper(source, row):
    yield row["customer"], (row["placed"], row["cents"])
