"""Chooses the tokens that a run adds to a tokenizer, and writes them into a tokenizer's files."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from millpond_platform.common.errors import ParentError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.spec.vocabulary import AddedToken

_TOKENIZER, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_LISTS_OF_SPECIAL_TOKENS = ("additional_special_tokens", "extra_special_tokens")


def choose_tokens(
    tokenizer: Any,
    texts: Sequence[str],
    inherited: Sequence[AddedToken],
    template: str,
    stop_ids: Collection[int],
) -> tuple[AddedToken, ...]:
    """Returns the changes that give a tokenizer a parent's tokens, and one token for each text.

    A special token that is asked for becomes an ordinary one, which data and replies may hold,
    unless the template writes it or it has a role.
    """
    own = {
        number: AddedToken.model_validate({"id": number, **token.__getstate__()})
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    changes = {one.id: one for one in inherited if _differs(one, own.get(one.id))}
    known = {one.content: one for one in (own | changes).values()}
    controls = {*stop_ids, *map(tokenizer.convert_tokens_to_ids, _with_roles(tokenizer))}
    next_id = 1 + max(len(tokenizer) - 1, *changes, *own, 0)
    for text in texts:
        if token := known.get(text):
            if token.special and not (token.roles or token.id in controls or text in template):
                changes[token.id] = token.model_copy(update={"special": False})
            continue
        pieces = tuple(ids_of(tokenizer, text))
        if len(pieces) == 1 and pieces[0] != tokenizer.unk_token_id:
            continue
        if (number := tokenizer.backend_tokenizer.token_to_id(text)) is None:
            number, next_id = next_id, next_id + 1
        else:  # in the vocabulary, though no text is ever cut into it
            pieces = ()
        changes[number] = AddedToken(id=number, content=text, pieces=pieces)
    return tuple(changes[number] for number in sorted(changes))


def _differs(parents: AddedToken, own: AddedToken | None) -> bool:
    return not own or parents.content != own.content or parents.special < own.special


def _with_roles(tokenizer: Any) -> list[str]:
    return [one for one in tokenizer.special_tokens_map.values() if isinstance(one, str)]


def ids_of(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def require_usable(tokenizer: Any, texts: Sequence[str], tokens: Sequence[AddedToken]) -> None:
    """Refuses tokens that the tokenizer, now that it has them, numbers or decodes wrongly."""
    for token in tokens:
        if tokenizer.backend_tokenizer.token_to_id(token.content) != token.id:
            raise ParentError(
                f"The parent's token {token.content!r:.200} has the id {token.id}, which does not "
                + say("fit this model's tokenizer. Give {--model} the one that it was trained on.")
            )
    for text in texts:
        ids = ids_of(tokenizer, text)
        read = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        if len(ids) != 1 or read.strip() != text.strip():
            message = (
                "This tokenizer cannot hold {text!r:.200} as one token: it would come back as "
                "{read!r:.200}. Leave it out of {--add-tokens}, or write it in ASCII."
            )
            raise RecipeError(say(message, text=text, read=read)).at("recipe.millpond.addTokens")


def write_tokens(folder: Path, tokens: Sequence[AddedToken]) -> None:
    """Puts the tokens into each of a saved tokenizer's files that any reader takes them from."""
    if not tokens:
        return

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    def write(name: str, content: Any) -> None:
        text = json.dumps(content, ensure_ascii=False, indent=None if "model" in content else 2)
        (folder / name).write_text(text + "\n", encoding="utf-8")

    whole, config = read(_TOKENIZER), read(_CONFIG)
    changed = {one.id: {"id": one.id, **one.settings} for one in tokens}
    added = {one["id"]: one for one in whole["added_tokens"]} | changed
    write(_TOKENIZER, whole | {"added_tokens": [added[number] for number in sorted(added)]})
    # llama.cpp's converter reads a SentencePiece model's added tokens from these two.
    if "added_tokens_decoder" in config or (folder / "tokenizer.model").exists():
        listed = config.get("added_tokens_decoder", {})
        config["added_tokens_decoder"] = listed | {str(one.id): one.settings for one in tokens}
    if (listed := read("added_tokens.json")) or (folder / "tokenizer.model").exists():
        kept = {text: number for text, number in listed.items() if number not in changed}
        write("added_tokens.json", kept | {one.content: one.id for one in tokens})
    special = {one["content"] for one in added.values() if one["special"]}
    roles = {role: one.content for one in tokens for role in one.roles}
    files = {_CONFIG: config, "special_tokens_map.json": None}
    for name, content in files.items():
        if content := content or read(name):
            for key in _LISTS_OF_SPECIAL_TOKENS:
                if isinstance(content.get(key), list):
                    content[key] = [one for one in content[key] if text_of(one) in special]
            write(name, content | roles)
    (folder / "tekken.json").unlink(missing_ok=True)  # which some readers prefer, and is now stale


def text_of(token: Any) -> Any:
    """Returns the text of a token as a tokenizer's config names it."""
    return token.get("content") if isinstance(token, dict) else token
