"""Give every visit back, with its price in euros."""


def mapper(source, row):
    yield None, {"shop": row["shop"], "user": row["user"], "euros": row["cents"] / 100}
