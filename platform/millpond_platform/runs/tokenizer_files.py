"""Gives a shipped folder the base's own tokenizer and processor files.

A tokenizer that transformers 5 has saved lacks `tokenizer.model` and the processor, and names a
class that transformers 4, and so llama.cpp's converter, cannot load.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from millpond_platform.chat.added_tokens import write_tokens
from millpond_platform.common.errors import ModelError
from millpond_platform.models.files import TOKENIZER_AND_PROCESSOR_FILES
from millpond_platform.results.adapter import TEMPLATE_FILE, TOKENIZER_CONFIG
from millpond_platform.spec.vocabulary import AddedToken, Vocabulary

_LEGACY_TEMPLATE = "chat_template.json"
_CLASS = "tokenizer_class"


def copy_tokenizer(
    base: Path, folder: Path, tokens: Sequence[AddedToken], *, is_merged: bool
) -> None:
    """Copies the base's files over those in `folder`, which has the template and the tokenizer of
    training. A file is changed only where it would be read otherwise than in training."""
    saved = read_config(folder / TOKENIZER_CONFIG)
    template = read_template(folder)
    for name in TOKENIZER_AND_PROCESSOR_FILES:
        is_unwanted = name == TEMPLATE_FILE or (name == _LEGACY_TEMPLATE and not template)
        if is_unwanted or not (base / name).is_file():
            continue
        shutil.copyfile(base / name, folder / name)
        if name.endswith("_config.json") or name == _LEGACY_TEMPLATE:
            config = read_config(base / name)
            config.pop("auto_map", None)  # which names code that is not shipped
            if "chat_template" in config:
                config["chat_template"] = template or None
            write_config(folder / name, config)

    # transformers corrects a wrong class by config.json, which an adapter's folder cannot have.
    config, used = read_config(folder / TOKENIZER_CONFIG), saved.get(_CLASS)
    is_misnamed = not is_merged and _plain(config.get(_CLASS)) != _plain(used)
    if used and (is_misnamed or not (base / TOKENIZER_CONFIG).is_file()):
        write_config(folder / TOKENIZER_CONFIG, config | {_CLASS: portable_class(used)})
    write_tokens(folder, tokens)


def set_vocabulary(config: dict[str, Any], vocabulary: Vocabulary | None) -> None:
    """Gives a whole model's config.json the size of its matrices, and says if they came apart."""
    if not vocabulary:
        return
    text = config.get("text_config", config)
    text["vocab_size"] = vocabulary.size
    if "vocab_size" in config:
        config["vocab_size"] = vocabulary.size
    if vocabulary.unties:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False


def is_saved_again(folder: Path) -> bool:
    """Whether transformers 5 wrote the folder's tokenizer."""
    return "backend" in read_config(folder / TOKENIZER_CONFIG)


def portable_class(name: str) -> str:
    """Returns a name that transformers 4 and 5 both know the tokenizer class by."""
    return "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name


def read_template(folder: Path) -> str:
    file = folder / TEMPLATE_FILE
    return file.read_bytes().decode() if file.exists() else ""


def special_tokens(folder: Path) -> dict[str, str]:
    """Returns `bos_token` and its like, as a template is given them."""
    files = (folder / "special_tokens_map.json", folder / TOKENIZER_CONFIG)
    return {
        name: token["content"] if isinstance(token, dict) else token
        for file in filter(Path.exists, files)
        for name, token in read_config(file).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{file} is not a JSON object ({error}). Correct it.") from None


def write_config(file: Path, config: dict[str, Any]) -> None:
    """Writes a JSON file, unless it already has that content."""
    if not file.exists() or read_config(file) != config:
        file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _plain(name: str | None) -> str:
    return portable_class(name or "").removesuffix("Fast")
