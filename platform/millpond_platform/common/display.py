"""Shows a document in a line at Python's prompt, and as a table in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from html import escape

Rows = Sequence[Sequence[str]]  # the first is the header


class Readable(ABC):
    """Goes before a document's other bases. `model_dump` still gives every field."""

    @abstractmethod
    def _facts(self) -> Mapping[str, object]:
        """Returns the main facts by their labels. Those that are None are not shown."""

    def _rows(self) -> Rows:
        return ()

    def __repr__(self) -> str:
        facts = "; ".join(f"{label}: {text}" for label, text in self._known_facts())
        return f"<{type(self).__name__} {printable(facts)}>"

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        facts = (
            _cells("th", [label]) + _cells("td", [text]) for label, text in self._known_facts()
        )
        rows = [_cells("td" if place else "th", row) for place, row in enumerate(self._rows())]
        # Jupyter would otherwise typeset whatever lies between two prices as a formula.
        tables = _table(facts) + (_table(rows) if rows[1:] else "")
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'

    def _known_facts(self) -> list[tuple[str, str]]:
        return [(label, str(fact)) for label, fact in self._facts().items() if fact is not None]


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would act on."""
    return "".join(one if one.isprintable() else ascii(one).strip("'") for one in text)


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="text-align: left">{escape(text)}</{tag}>' for text in texts)


def _table(rows: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
