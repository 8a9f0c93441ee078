"""Mappers that turn a line's number into that pair of a list, in each way that the engine runs one.

They have a short file to themselves, because it is compiled again for each shape of pairs.
"""

STYLES = ["looped", "listed_keys", "called", "returning"]


def mapper_of(pairs, style):
    def looped(source, line):
        key, value = pairs[int(line)]
        yield key, value

    def listed_keys(source, line):
        key, value = pairs[int(line)]
        for each in [key]:
            yield each, value

    def called(source, line):
        while True:
            yield pairs[int(line)]
            return

    def returning(source, line):
        return [pairs[int(line)]]

    return locals()[style]
