"""Drop short and repetitive documents from a corpus, and add each one's word count."""

FEWEST_WORDS = 120


def word_count(text):
    """0 for a document that is to be dropped."""
    words = text.split()
    if len(words) < FEWEST_WORDS or not 3 <= len(text) / len(words) <= 10:
        return 0
    return len(words)


def mapper(source, doc):
    if count := word_count(doc["text"]):
        doc["words"] = count
        yield None, doc
