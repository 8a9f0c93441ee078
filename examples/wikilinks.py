"""Count the pages that link to each article, in Wikipedia's XML dumps.

mr run examples/wikilinks.py 'enwiki-*-pages-articles*.bz2' -o links.tsv

`input_format` gets each file unpacked, as a stream. A dump in several files uses several workers.
"""

import re
from xml.etree import ElementTree

import mapmill as mr

LINK = re.compile(r"\[\[([^\]|#]+)")


def input_format(source, stream):
    events = ElementTree.iterparse(stream, ["start", "end"])
    _, root = next(events)
    for event, element in events:
        if event == "end" and element.tag.endswith("}page"):
            yield {
                "title": element.findtext("{*}title"),
                "text": element.findtext("{*}revision/{*}text", ""),
            }
            root.clear()  # Or it would keep every page.


def mapper(source, page):
    for target in {found.strip() for found in LINK.findall(page["text"])}:
        yield target, 1


reducer = mr.sum
