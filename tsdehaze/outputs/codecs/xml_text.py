"""Building well-formed XML from arbitrary text."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

_INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def create_element(tag: str, *content: Element | object, **attributes: object) -> Element:
    """`content` is child elements or one text value. Underscores in attribute names become hyphens."""
    node = Element(tag, {name.replace("_", "-"): _sanitise_text(value) for name, value in attributes.items()})
    for part in content:
        if isinstance(part, Element):
            node.append(part)
        else:
            node.text = _sanitise_text(part)
    return node


def serialise_document(root: Element) -> bytes:
    ElementTree.indent(root)
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "utf-8") + b"\n"


def _sanitise_text(value: object) -> str:
    return _INVALID_CHARACTERS.sub("\ufffd", str(value))
