"""Add each customer's name (CSV: id, name) to their orders (Parquet: order, customer, amount).

    mr run examples/join.py customers.csv orders.parquet -o joined.parquet

Values arrive in input order, so with the customers named first, no order is held in memory.
"""

import mapmill as mr


def mapper(source, row):
    # CSV gives text and Parquet gives numbers, and "42" is not the key 42.
    yield int(row["id"] if "name" in row else row["customer"]), row


def reducer(customer, rows):
    name = None
    for position, row in enumerate(rows):
        if "name" in row:
            if position:
                raise ValueError("give the customers before the orders, and each customer once")
            name = row["name"]
        else:
            mr.increment("orders without a customer", name is None)
            yield None, {**row, "name": name}
