"""Add each customer's name (CSV: id, name) to their orders (Parquet: order, customer, amount).

    mr run examples/join.py --input customers=customers.csv --input orders=orders.parquet \\
        -o joined.parquet

Values arrive in the order of a step's `input`, so a customer comes before their orders, and no
order is held in memory.
"""

import mapmill as mr


def name_by_id(source, customer):
    # CSV gives text and Parquet gives numbers, and "42" is not the key 42.
    yield int(customer["id"]), customer["name"]


def order_by_customer(source, order):
    yield order["customer"], order


def join(customer, values):
    name = None
    for value in values:
        if isinstance(value, dict):
            mr.increment("orders without a customer", name is None)
            yield None, {**value, "name": name}
        elif name is None:
            name = value
        else:
            raise ValueError(f"two customers have the id {customer}")


job = mr.Job(
    mr.Step(name_by_id, input="customers", name="names"),
    mr.Step(order_by_customer, input="orders", name="purchases"),
    mr.Step(reducer=join, input=["names", "purchases"]),
)
