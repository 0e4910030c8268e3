"""Builds HTML in which everything is text unless it was made here."""

import html
import re
from collections.abc import Iterable

# Control characters, those that reorder the text around them, and bytes that were not UTF-8.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Markup(str):
    """HTML that is safe as it is."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """An element. `name` may end in classes, as in "p.note". A `_` in an attribute becomes `-`."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = (f' {key.replace("_", "-")}="{_escape(str(v))}"' for key, v in attributes.items())
    end = "" if name == "meta" else f"</{name}>"
    return Markup(f"<{name}{''.join(pairs)}>{_join(content)}{end}")


def _join(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escape(content)
    return "".join(map(_join, content or ()))


def _escape(text: str) -> str:
    return html.escape(_INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text))
