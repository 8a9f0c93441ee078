"""Add up revenue by store and month."""

import mapmill as mr


def revenue_cents(quantity, price, discount):
    return round(int(quantity) * float(price) * (100 - int(discount)))


def mapper(source, row):
    cents = revenue_cents(row["quantity"], row["price"], row["discount"])
    yield (row["store"], row["date"][:7]), cents


reducer = mr.sum
