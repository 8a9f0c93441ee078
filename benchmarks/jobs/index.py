"""List the documents in which each word occurs. A line is `id<TAB>text`."""


def mapper(source, line):
    number, _, text = line.partition("\t")
    document = int(number)
    for word in text.split():
        yield word, document


def reducer(word, documents):
    yield word, sorted(set(documents))
