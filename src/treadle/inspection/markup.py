"""HTML as a tree, in which a string is always text and never markup."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element


def tag(name: str, /, *content: str | Element | Iterable[Element], **attributes: object) -> Element:
    """`tag("td.number", ...)` has that class. Text comes before any elements."""
    kind, *classes = name.split(".")
    element = Element(kind, {key: str(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for part in content:
        if isinstance(part, str):
            element.text = (element.text or "") + part
        else:
            element.extend([part] if isinstance(part, Element) else list(part))
    return element
