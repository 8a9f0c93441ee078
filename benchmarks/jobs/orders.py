"""Describe each customer's orders: how many, how much, and the longest pause between two."""

from itertools import pairwise


def profile(customer, orders):
    orders = sorted(orders)
    pauses = [(later[0] - earlier[0]).days for earlier, later in pairwise(orders)]
    return {
        "customer": customer,
        "orders": len(orders),
        "cents": sum(cents for _, cents in orders),
        "first": orders[0][0],
        "longest_pause": max(pauses, default=0),
    }


def mapper(source, row):
    yield row["customer"], (row["placed"], row["cents"])


def reducer(customer, orders):
    yield None, profile(customer, orders)
