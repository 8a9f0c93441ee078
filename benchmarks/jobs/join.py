"""Join each order to its customer. A line is `side,customer id,rest`, with side `C` or `O`."""


def mapper(source, line):
    side, customer_id, rest = line.split(",", 2)
    yield int(customer_id), (side, rest)


def reducer(customer_id, rows):
    # Not every engine keeps values in input order, so the customer may come last.
    customers, orders = [], []
    for side, rest in rows:
        (customers if side == "C" else orders).append(rest)
    for customer in customers:
        for order in orders:
            yield customer_id, f"{customer},{order}"
