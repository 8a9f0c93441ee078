"""Write every row as it is."""


def mapper(source, row):
    yield None, row
