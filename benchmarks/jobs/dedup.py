"""Of the documents that have the same text, keep the one with the lowest id."""

import hashlib


def fingerprint(text):
    return hashlib.md5(text.lower().encode()).hexdigest()


def mapper(source, doc):
    yield fingerprint(doc["text"]), doc


def reducer(key, docs):
    yield None, min(docs, key=lambda doc: doc["id"])
