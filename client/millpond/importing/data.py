"""Names a trainer's datasets as Millpond's sources."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from millpond.importing.translation import Translation
from millpond_platform.common.data_files import is_data_file

_LOADERS = ("json", "csv", "parquet")  # names for `datasets` to read its data_files by
_SPLIT = re.compile(r"(?P<name>[\w.-]+)(\[0?%?:(?P<first>[1-9]\d*)(?P<percent>%?)\])?")
_BY_HASH = "The rows are chosen by their hash, and are not the first ones."
# No row of --eval is trained, so all of the split there would leave nothing to train on.
_OF_THE_TRAINED = "It is a part of the training data, so it is left out of --eval."


@dataclass
class Dataset:
    """The places of one dataset's files, and the options that each of them gets."""

    t: Translation
    is_held_out: bool
    places: list[str] = field(default_factory=list)
    options: list[tuple[str, object]] = field(default_factory=list)
    split_key: str = ""

    def locate(self, key: str, *, files: str = "", folder: str = "", revision: str = "") -> None:
        """Reads the arguments of `load_dataset`, given their keys."""
        t = self.t
        if not (path := t.get(key, str)):
            raise t.fault(key, "the name or the path of a dataset")
        if isinstance(t.config.get(files), dict):
            inner = t.names(f"{files}.train") if t.open(files) else []
            files = f"{files}.train"
        else:
            inner = t.names(files)
        parts = [one.removeprefix("./") for one in inner] or t.names(folder)
        if inner and (path in _LOADERS or is_data_file(Path(path))):
            self.places = inner
        elif "://" in path or _is_local(path):
            self.places = [f"{path.rstrip('/')}/{one}" for one in parts] or [path]
        else:
            pinned = t.config.get(revision)
            root = f"hf://datasets/{path}" + f"@{quote(str(pinned), safe='')}" * bool(pinned)
            self.places = [f"{root}/{one}" for one in parts] or [root]
        for one in (key, files, folder, revision):
            t.mark(one, "translated", " ".join(self.places))

    @property
    def has_splits(self) -> bool:
        return all(one.startswith("hf://") and not is_data_file(Path(one)) for one in self.places)

    def choose(self, *, config: str = "", split: str = "", default_split: str = "") -> None:
        t, self.split_key = self.t, split
        if self.has_splits and (name := t.get(config, str)) not in (None, "default"):
            self.add("config", name, config)
        else:
            t.mark(config, "not_needed", "The source has no other config to choose.")
        if not (text := t.get(split, str) or default_split):
            return
        if not (found := _SPLIT.match(text)):
            raise t.fault(split, "the name of a split")
        if self.has_splits:
            self.add("split", found["name"], split)
        else:
            t.mark(split, "not_needed", "Files have no splits.")
        if found.end() < len(text) or (found["percent"] and self.is_held_out):
            detail = f"All of {found['name']} is used. For a part, add rows=N after the source's #."
            t.mark(split, "no_equivalent", detail)
        elif found["percent"]:
            self.add("weight", f"{int(found['first']) / 100:g}", split, _BY_HASH)
        elif found["first"]:
            self.limit(int(found["first"]), split)

    def limit(self, rows: int | None, key: str) -> None:
        if rows:
            each = " Each of its files gets that limit." * (len(self.places) > 1)
            self.add("rows", rows, key, _BY_HASH + each)

    def weigh(self, key: str) -> None:
        if (weight := self.t.get(key, float)) in (None, 1):
            self.t.mark(key, "not_needed", "Each row is trained once in an epoch.")
        elif not self.is_held_out and "weight" not in dict(self.options):
            self.add("weight", f"{weight:g}", key)

    def add(self, option: str, value: object, key: str, caveat: str = "") -> None:
        self.options.append((option, value))
        detail = f"{option}={value} in the source" + f". {caveat}" * bool(caveat)
        self.t.mark(key, "approximated" if caveat else "translated", detail)

    def finish(self) -> None:
        options = ",".join(f"{name}={quote(str(value))}" for name, value in self.options)
        own = dict(self.options)
        chosen = own.get("config"), own.get("split", "train")
        for place in self.places:
            if not self.is_held_out:
                self.t.trained.add((place, chosen))
            elif (place, chosen) in self.t.trained and self._is_a_slice:
                self.t.mark(self.split_key, "approximated", _OF_THE_TRAINED)
                continue
            place = f"./{place}" if place.startswith("-") else place
            side = self.t.held_out if self.is_held_out else self.t.data
            side.append(place + f"#{options}" * bool(options))
            if "://" not in place and not _exists(place):
                self.t.notes.append(f"{place} is not here. Correct it in the command.")

    @property
    def _is_a_slice(self) -> bool:
        return "[" in (self.t.get(self.split_key, str) or "")


def _is_local(path: str) -> bool:
    is_like_a_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) and not is_data_file(Path(path))
    return _exists(path) or not is_like_a_name


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111, which never raise
