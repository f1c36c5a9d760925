"""Fetches one split of a dataset on the Hugging Face Hub, at one commit.

The `datasets` library chooses the files, from the repository's listing and its card. It is shown
only empty copies of them, so it fetches nothing and runs nothing, and it answers alike offline.
"""

import glob
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote

from millpond.sources.fetching import Fetched, is_safe, lay_out, require_extra, require_room
from millpond_platform.common.data_files import is_data_file, is_named_as_held_out, known_format
from millpond_platform.common.errors import DataError, HubUnavailableError
from millpond_platform.common.progress import Observer
from millpond_platform.common.text import counted

_CARD = "README.md"
_FIRST = [_CARD, ".gitattributes"]  # every repository has the second, and no match gets a warning
_CHOOSES_FILES = ("config_name", "data_files", "data_dir", "default")  # of a config in the card
_TO_SCORE = ("validation", "valid", "val", "dev", "test", "eval")
_MAX_NAMES_LISTED = 50


def fetch_from_hub(
    url: str,
    split: str | None,
    config: str | None,
    scratch: Path,
    observer: Observer,
    *,
    is_held_out: bool,
) -> Fetched:
    """Fetches into the Hub's own cache. The source's name has all that was chosen, to repeat it."""
    require_extra("hub", "datasets", url)
    from huggingface_hub import constants, get_cached_repo_tree, snapshot_download

    repository, revision, inside = _parsed(url)
    observer.status(f"Listing {url}")
    with _explaining(repository, revision):
        root = Path(
            snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns=_FIRST
            )
        )
        listing = get_cached_repo_tree(repository, repo_type="dataset", revision=root.name)
    sizes = {file.path: file.size for file in listing if is_safe(file.path)}
    name = f"hf://datasets/{repository}@{root.name}" + f"/{inside}" * bool(inside)

    if inside in sizes or "*" in inside:
        files = [inside] if inside in sizes else sorted(f for f in sizes if fnmatchcase(f, inside))
        if config or split not in (None, "train"):
            raise DataError(
                f"{url} names files, which have no split or config. Remove that option."
            )
    elif files := [file for file in sizes if not inside or file.startswith(f"{inside}/")]:
        if inside and config:
            raise DataError(f"{url} names a folder, which has no configs. Give one or the other.")
        configs = [] if inside or _CARD not in sizes else _configs_in(root / _CARD, url)
        config, splits = _splits(url, files, inside, configs, config, scratch)
        split = _chosen(url, list(splits), split, is_held_out=is_held_out)
        files, options = splits[split], {"config": config, "split": split}
        name += "#" + ",".join(f"{key}={quote(one)}" for key, one in options.items() if one)
    if not files:
        raise DataError(f"{url} has no such files. Check the path.")

    for file in files:
        known_format(Path(f"{repository}/{file}"))
    if missing := [file for file in files if not (root / file).exists()]:
        size = sum(sizes[file] for file in missing)
        require_room(name, size, Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE")
        observer.status(f"Fetching {counted(len(missing), 'file')}, {size / 1e6:,.1f} MB")
        with _explaining(repository, revision):
            patterns = list(map(glob.escape, missing))
            snapshot_download(
                repository, repo_type="dataset", revision=root.name, allow_patterns=patterns
            )
    names = {root / file: f"hf://datasets/{repository}/{file}" for file in files}
    return Fetched(name, list(names), names)


def _parsed(url: str) -> tuple[str, str | None, str]:
    from huggingface_hub.errors import HfUriError
    from huggingface_hub.utils import parse_hf_uri  # type: ignore[attr-defined]

    try:
        if (uri := parse_hf_uri(url)).type == "dataset":
            return uri.id, uri.revision, uri.path_in_repo.rstrip("/")
    except HfUriError:
        pass
    raise DataError(f"{url} names no dataset. Write hf://datasets/ORG/NAME[@REVISION][/PATH].")


def _configs_in(card: Path, url: str) -> list[dict[str, Any]]:
    """Returns the card's configs, with only the keys that choose files."""
    from huggingface_hub import metadata_load

    with _choosing(url):
        configs = [
            {key: one[key] for key in _CHOOSES_FILES if key in one}
            for one in (metadata_load(card) or {}).get("configs") or ()
        ]
    if not all(map(is_safe, _texts_in(configs))):
        raise DataError(f"The card of {url} names files outside it. Name its own files by a path.")
    return configs


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    else:
        yield str(value)


def _splits(
    url: str,
    files: list[str],
    inside: str,
    configs: list[dict[str, Any]],
    config: str | None,
    scratch: Path,
) -> tuple[str | None, dict[str, list[str]]]:
    """Returns the config's name, if the dataset has named ones, and the files of each split."""
    if not any(is_data_file(Path(file)) for file in files):
        raise DataError(
            f"{url} holds no file in a format that Millpond reads, and a dataset's script is never "
            "run. Try the Hub's own conversion, at @refs/convert/parquet."
        )
    names = [str(one.get("config_name")) for one in configs] or ["default"]
    has_default = len(names) == 1 or "default" in names or any(c.get("default") for c in configs)
    if config not in names if config else not has_default:
        fault = f"has no config {config!r}" if config else "has several configs"
        raise DataError(f"{url} {fault}. Add #config=NAME, with one of: {_listed(names)}.")
    copy = scratch.resolve() / "repository"
    with _choosing(url):
        lay_out(copy, (file.removeprefix(f"{inside}/") for file in files))
        (copy / _CARD).write_text(
            f"---\n{json.dumps({'configs': configs} if configs else {})}\n---\n"
        )
        from datasets import load_dataset_builder

        chosen = load_dataset_builder(str(copy), config, cache_dir=str(scratch / "cache")).config
        splits = {
            str(split): [Path(inside, Path(one).relative_to(copy)).as_posix() for one in paths]
            for split, paths in chosen.data_files.items()
        }
    return None if chosen.name == "default" else chosen.name, splits


def _chosen(url: str, splits: list[str], asked: str | None, *, is_held_out: bool) -> str:
    if asked in splits:
        return asked
    if asked:
        hint = " To use a part of one, add rows=N." * ("[" in asked)
        raise DataError(f"{url} has no split {asked!r}. It has: {_listed(splits)}.{hint}")
    for name in _TO_SCORE if is_held_out else ["train"]:
        if name in splits:
            return name
    if len(splits) == 1 and (is_held_out or not is_named_as_held_out(Path(splits[0]))):
        return splits[0]
    use = "to score" if is_held_out else "to train on"
    raise DataError(
        f"{url} has no usual split {use}. Add #split=NAME, with one of: {_listed(splits)}."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES_LISTED]) + " and more" * (len(names) > _MAX_NAMES_LISTED)


@contextmanager
def _choosing(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a card may hold anything, and the library raises what it meets
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"The splits of {url} cannot be told from its card and its files ({cause:.300}). "
            "Name the files after the dataset, as in /data/train-*.parquet."
        ) from None


@contextmanager
def _explaining(repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
        return
    except errors.GatedRepoError:
        fault = "is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        fault = f"has no revision {revision!r}. Correct what follows the @"
    except errors.RepositoryNotFoundError:
        fault = "is not on the Hub. Check the name; a private one needs HF_TOKEN"
    except (OSError, httpx.HTTPError, RuntimeError, errors.CachedRepoTreeNotFoundError) as error:
        if not constants.HF_HUB_OFFLINE:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise HubUnavailableError(
                f"The dataset {repository!r} could not be fetched from the Hub ({cause}). Try "
                "again later."
            ) from None
        fault = (
            "is not in the cache with that revision and split, and HF_HUB_OFFLINE is set. Fetch "
            "it once without that"
        )
    raise DataError(f"The dataset {repository!r} {fault}.")
