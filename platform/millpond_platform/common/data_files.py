"""Tells from their names which files hold data, in what format, and for which split."""

import io
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from millpond_platform.common.errors import DataError
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Notify
from millpond_platform.common.sources import MAX_UPLOADED_FILES, DataSource, Side
from millpond_platform.common.text import counted, plain_key

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
_KNOWN_FORMATS = f"{', '.join(_FORMATS)}, each also with .gz"

Split = Literal["train", "validation", "test"]

# The words of Hugging Face's datasets library, and a few more that people use.
_SPLIT_OF_WORD: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "heldout", "holdout"], "test"),
}
_FILLER = {"data", "dataset", "set", "split", "part", "shard", "of", "v"}
_WORD = re.compile(r"(?i:h[eo]ld[-_ ]out)|[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")
_ABOUT_THE_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_MAX_NAMES_LISTED = 10


@dataclass(frozen=True)
class DataPaths:
    """Where a run's data lies. The recipe says how to read it."""

    train: Sequence[Path]
    held_out: Sequence[Path] = ()
    kept_out: Sequence[Path] = ()  # their rows are neither trained on nor scored
    dataset_hash: str | None = None  # for choosing rows, where the data comes with one
    names: Mapping[Path, str] = field(default_factory=dict)  # for messages, in place of a path
    unit: str | None = None  # what messages call a row, if not its format's "line" or "row"
    # Paths that share one object are one source. A path that is not here is a source by itself.
    sources: Mapping[tuple[Side, Path], DataSource] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for path in (*self.train, *self.held_out, *self.kept_out):
            if not path.exists():
                raise DataError(f"{self.names.get(path, path)} does not exist. Check the path.")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. A completion alone is plain text."""

    prompt: str | tuple[str, ...] | None = None  # several are joined, in this order
    completion: str | None = None
    method: str = "sft"  # which decides what the other columns mean

    @property
    def prompts(self) -> tuple[str, ...]:
        names = (self.prompt,) if isinstance(self.prompt, str) else self.prompt or ()
        return tuple(filter(None, names))


def check_reading(columns: Columns, encoding: str | None) -> None:
    """Refuses columns and encodings with which no file could be read."""
    keys = set(map(plain_key, columns.prompts))
    if keys and not columns.completion and columns.method == "sft":
        raise DataError(say("{--prompt-column} needs {--completion-column}, to name the reply."))
    if columns.completion and plain_key(columns.completion) in keys:
        message = say("{--prompt-column} and {--completion-column} must name different columns.")
        raise DataError(message)
    if len(keys) < len(columns.prompts):
        raise DataError(say("{--prompt-column} names one column twice. Name each once."))
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, ValueError):
        message = say("{--encoding} {name!r} is unknown. Try cp1252 or utf-16.", name=encoding)
        raise DataError(message) from None


class DataFiles(NamedTuple):
    train: list[Path]
    held_out: list[Path]
    kept_out: list[Path]  # not scored, and read only so that no copy of their rows is trained


Finder = Callable[[Sequence[Path], Sequence[Path], Notify], DataFiles]


def find_files(train: Sequence[Path], held_out: Sequence[Path], notify: Notify) -> DataFiles:
    """Sorts the files into splits. A folder stands for its data files; a named file stays put."""
    training_folders = {path.resolve() for path in train if path.is_dir()}
    scored = [
        file
        for path in held_out
        if path.resolve() not in training_folders  # which gives its own held-out files
        for file in (_held_out_in(path, notify) if path.is_dir() else [path])
    ]
    placed = {file.resolve() for file in (*train, *scored)}
    trained: list[Path] = []
    apart: dict[Split, list[Path]] = {"validation": [], "test": []}
    for path in train:
        if not path.is_dir():
            trained.append(path)
            continue
        found: list[Path] = []
        for file, split in _splits_in(path, notify).items():
            if file.resolve() not in placed:
                apart.get(split or "train", found).append(file)
        if found:
            notify(f"Training on {_listed(found, path)}")
        trained += found

    if not trained and train:
        raise DataError(
            f"Every data file in {', '.join(map(str, train))} is held out, by its name or by "
            + say("{--eval}, so there is nothing to train on. ")
            + "To train on a file, name the file itself."
        )
    kept_out: list[Path] = []
    for files in filter(None, apart.values()):
        if scored:
            fix = say("To score them, use {--eval}.")
            notify(f"Neither training on nor scoring {_listed(files)} " + fix)
            kept_out += files
        else:
            notify(f"Holding out, by name, {_listed(files)} To train on one, name the file itself.")
            scored = files
    return DataFiles(trained, scored, kept_out)


def files_to_upload(train: Sequence[Path], held_out: Sequence[Path], notify: Notify) -> DataFiles:
    """Finds the files, and refuses before the upload what the service would refuse after it."""
    found = find_files(train, held_out, notify)
    for side, files in zip(("training", "held-out", "unscored"), found, strict=True):
        if len(files) > MAX_UPLOADED_FILES:
            raise DataError(
                f"The {side} data is in {len(files):,} files, and a job takes at most "
                f"{MAX_UPLOADED_FILES:,}. Join them into fewer files. Nothing was uploaded."
            )
        for file in files:
            known_format(file)
    return found


def files_to_score(paths: Sequence[Path], notify: Notify) -> list[Path]:
    """Returns an evaluation's files. A folder gives those that are not named for training."""
    found: list[Path] = []
    for path in paths:
        found += (files := files_to_upload([], [path], lambda _: None).held_out)
        if path.is_dir():
            notify(f"Scoring {_listed(files, path)}")
    return found


def known_format(file: Path) -> str:
    """Returns the file's suffix without any .gz, and refuses one that Millpond cannot read."""
    kind = _format(file)
    if kind and kind not in _FORMATS:
        raise DataError(
            f"{file}: Millpond does not read {kind} files. Save it as one of {_KNOWN_FORMATS}."
        )
    return kind


def _format(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def is_named_as_held_out(file: Path) -> bool:
    return _split_of(Path(file.name), at_any_word=False) not in (None, "train")


def is_data_file(file: Path) -> bool:
    return _format(file) in _FORMATS and file.name not in _ABOUT_THE_DATA


def is_hidden(relative: Path) -> bool:
    return any(part.startswith((".", "~$")) for part in relative.parts)


def files_of_split(folder: Path, split: str, name: str) -> list[Path]:
    """Returns the files of the folder `name` that are named for a split. Others are `train`."""
    splits = {file: one or "train" for file, one in _splits_in(folder, lambda note: None).items()}
    if files := [file for file, one in splits.items() if one == _SPLIT_OF_WORD.get(split.lower())]:
        return files
    known = ", ".join(sorted(set(splits.values())))
    raise DataError(f"{name} has no split {split!r}. By its files' names, it has: {known}.")


def _held_out_in(folder: Path, notify: Notify) -> list[Path]:
    splits = _splits_in(folder, notify)
    found = [file for file, split in splits.items() if split != "train"] or list(splits)
    if for_training := sorted(splits.keys() - set(found)):
        notify(f"Not holding out {_listed(for_training, folder)} They are named for training.")
    notify(f"Holding out {_listed(found, folder)}")
    return found


def _splits_in(folder: Path, notify: Notify) -> dict[Path, Split | None]:
    """Returns the folder's data files in the order of their names, each with its split."""
    visible = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not is_hidden(file.relative_to(folder))
    ]
    found = list(filter(is_data_file, visible))
    if not found:
        raise DataError(f"{folder} holds no data file. Millpond reads {_KNOWN_FORMATS}.")
    if others := sorted({*visible} - {*found}):
        notify(f"Passing over {_listed(others, folder)}")
    # "test" in the middle of a name is as likely its subject, unless the folder names its splits.
    splits = {file: _split_of(file.relative_to(folder), at_any_word=True) for file in found}
    if "train" in splits.values():
        return splits
    return {file: _split_of(file.relative_to(folder), at_any_word=False) for file in found}


def _split_of(file: Path, *, at_any_word: bool) -> Split | None:
    """Returns the split that a path names. In train/unit_test.jsonl, the whole name wins."""
    stem = Path(file.stem if file.suffix.lower() == ".gz" else file.name).stem
    names = [_words(name) for name in (*file.parts[:-1], stem)]
    sole = [words[0] for words in names if len(words) == 1]
    if whole := _splits_named(sole):
        return next((split for split in whole if split != "train"), "train")
    kept = (words if at_any_word else words[:1] + words[-1:] for words in names)
    return next(reversed(_splits_named([word for words in kept for word in words])), None)


def _words(name: str) -> list[str]:
    words = (re.sub(r"[-_ ]|(?<=.)set$", "", word.lower()) for word in _WORD.findall(name))
    return [word for word in words if word not in _FILLER]


def _splits_named(words: Sequence[str]) -> list[Split]:
    return [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]


def _listed(files: Collection[Path], folder: Path | None = None) -> str:
    names = [str(file.relative_to(folder) if folder else file) for file in files]
    more = " and more" * (len(names) > _MAX_NAMES_LISTED)
    where = f" in {folder}" if folder else ""
    return f"{counted(len(names), 'file')}{where}: {', '.join(names[:_MAX_NAMES_LISTED])}{more}."
