"""Reads a report back, with the standard library's parsers."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.pictures = set(), [], []
        self.sections, self.tables, self.cards, self.folded = {}, {}, [], []
        self._text, self._title, self._rows = "", None, None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._text = "" if tag != "span" else self._text
        for name, value in attributes:
            if name in ("src", "href"):
                self.addresses.append(value)
            if value.startswith("data:image/svg+xml"):
                drawing = ElementTree.fromstring(base64.b64decode(value.partition(",")[2]))
                self.pictures.append([node.text for node in drawing.iterfind(".//{*}text")])
        if tag == "tr":
            self._rows.append([])

    def handle_data(self, data):
        self._text += data

    def handle_endtag(self, tag):
        if tag == "h2":
            self._title = self._text
            self.sections[self._title] = ""
        elif tag == "p":
            self.sections[self._title] += self._text
        elif tag in ("caption", "summary"):
            self._rows = self.tables[self._text] = []
            self.folded += [self._text] * (tag == "summary")
        elif tag in ("figcaption", "blockquote"):
            self.cards.append(self._text.strip())
        elif tag in ("td", "th"):
            self._rows[-1].append(self._text)

    def column(self, caption, name, kind=float):
        (header, *rows), *_ = (rows for key, rows in self.tables.items() if caption in key)
        return [kind(row[header.index(name)]) for row in rows]

    @property
    def bounds(self):
        """Each one's value, verdict, subject and note, by the first word of its name."""
        rows = (row for key, rows in self.tables.items() if "bounds" in key for row in rows[1:])
        return {name.split()[0].strip(","): cells for name, *cells in rows}

    @property
    def left_out(self):
        return {title: text for title, text in self.sections.items() if text.startswith("Left out")}
