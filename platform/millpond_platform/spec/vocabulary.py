"""What a run changes in the tokenizer, and which of the base's own weights its adapter replaces."""

from typing import Any

from millpond_platform.common.documents import Document
from millpond_platform.common.text import counted
from millpond_platform.spec.flags import omitted_at


class AddedToken(Document):
    """A token that the base's tokenizer lacks or treats otherwise, with tokenizer.json's fields."""

    id: int
    content: str
    special: bool = omitted_at(False)
    single_word: bool = omitted_at(False)
    lstrip: bool = omitted_at(False)
    rstrip: bool = omitted_at(False)
    normalized: bool = omitted_at(False)
    roles: tuple[str, ...] = omitted_at(())  # such as eos_token
    pieces: tuple[int, ...] = omitted_at(())  # of a token that is new in this run: its old ids

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self if name not in ("id", "roles", "pieces")}


class Vocabulary(Document):
    """Modules go by their names in the published model."""

    tokens: tuple[AddedToken, ...]
    ids: tuple[int, ...]  # whose rows are trained, even in a matrix that is otherwise frozen
    base_size: int
    size: int  # the rows of the embeddings and the head
    matrices: tuple[str, ...]  # the embeddings, and the head if it is used and has its own weight
    tied_head: str | None  # which has the embeddings' weight
    whole: tuple[str, ...]  # matrices and norms that are trained whole
    unties: bool  # the base's head is tied, and gets a weight of its own

    @property
    def grows(self) -> bool:
        return self.size > self.base_size

    @property
    def by_rows(self) -> tuple[str, ...]:
        """Returns the matrices of which only the rows `ids` are trained."""
        return tuple(name for name in self.matrices if self.ids and name not in self.whole)

    @property
    def trains_whole_head(self) -> bool:
        has_head = bool(self.tied_head or self.matrices[1:])
        return has_head and self.matrices[-1] in self.whole

    @property
    def trained_parts(self) -> str:
        """Says what an adapter trains beside its LoRA."""
        titles = dict(zip(self.matrices, ("the embeddings", "the head"), strict=False))
        if self.tied_head:
            titles[self.matrices[0]] += " and their tied head"
        rows = " and ".join(titles[name] for name in self.by_rows)
        parts = [f"{counted(len(self.ids), 'row')} of {rows}"] if rows else []
        parts += [f"all of {title}" for name, title in titles.items() if name in self.whole]
        if norms := {*self.whole} - {*titles}:
            parts.append(counted(len(norms), "norm"))
        return ", and ".join(parts)

    def peft_settings(self, other_modules: tuple[str, ...] = ()) -> dict[str, Any]:
        """Returns the keys of adapter_config.json that tell PEFT of these weights."""
        # Older versions of PEFT do not tie a saved module, so the head is listed too.
        tied = [self.tied_head] if self.tied_head and self.trains_whole_head else []
        return {
            "modules_to_save": [*self.whole, *tied, *other_modules] or None,
            "trainable_token_indices": {name: [*self.ids] for name in self.by_rows} or None,
            "ensure_weight_tying": bool(tied),
        }
