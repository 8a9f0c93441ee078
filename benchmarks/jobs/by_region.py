"""Write every row as it is, in a folder for its region."""

partition_by = ["region"]


def mapper(source, row):
    yield None, row
