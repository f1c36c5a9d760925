"""Takes a bundle's graders out of its files, with the hashes that a submission names them by."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from millpond_platform.common.documents import Contract, Document, Ref, parse
from millpond_platform.common.errors import RequestError
from millpond_platform.common.hashes import canonical_hash, release_hash, sha256
from millpond_platform.common.parsing import parse_json
from millpond_platform.spec.graders import OpenPondGraders
from millpond_platform.spec.protocol_recipes import Json

GRADERS_FILE, BINDING_FILE = "graders.json", "reward-binding.json"
SET_NAME = "taskset"
_CODE = "invalid_bundle"
_MAX_BYTES = 4 << 20  # since every job keeps its own copy


class BundledGraders(Document):
    """A fault refuses no bundle, since most methods can do without graders."""

    graders: OpenPondGraders | None = None
    hashes: tuple[str, ...] = ()  # of the set, and as older builders have it, of its first grader
    composer: Ref | None = None
    fault: str | None = None


class _GradersFile(Contract):
    graders: Annotated[list[Json], Field(max_length=1_000)] = Field(default_factory=list)
    fixtures: list[Json] = Field(default_factory=list)


class _Binding(Contract):
    id: str
    content_hash: str
    sources: list[Json]


class _BindingFile(Contract):
    binding: _Binding


def graders_in(files: Mapping[str, bytes], tasks: Sequence[Json]) -> BundledGraders | None:
    try:
        return _read(files, tasks)
    except RequestError as error:
        return BundledGraders(fault=str(error))


def _read(files: Mapping[str, bytes], tasks: Sequence[Json]) -> BundledGraders | None:
    raw = parse_json(files.get(GRADERS_FILE, b"{}"), GRADERS_FILE)
    file, binding, composer = parse(_GradersFile, raw, GRADERS_FILE, _CODE), None, None
    if BINDING_FILE in files:
        binding = parse_json(files[BINDING_FILE], BINDING_FILE)
        named = parse(_BindingFile, binding, BINDING_FILE, _CODE).binding
        ref = named.model_dump(exclude={"sources"})
        composer = parse(Ref, ref, f"{BINDING_FILE}.binding", _CODE)
    elif not file.graders:
        return None
    tested = {str(fixture.get("taskId")) for fixture in file.fixtures}
    definition = file.model_dump() | {"tasks": [task for task in tasks if task["id"] in tested]}
    modules = dict(_texts_named_in([file.graders, binding], files))
    if modules or (binding and binding.get("assets")):  # a verifier may read its task's context
        contexts = {str(task.get("privilegedContextRef")) for task in tasks}
        modules |= {path: _text(files, path) for path in sorted(contexts & files.keys())}
    graders = OpenPondGraders(
        name=SET_NAME, definition=definition, binding=binding, modules=modules
    )
    try:
        size = len(graders.model_dump_json())
    except ValueError:
        fault = "The graders hold half of a surrogate pair, or are nested too deeply."
        raise RequestError(_CODE, fault) from None
    if size > _MAX_BYTES:
        fault = f"With their fixtures and files, the graders are over {_MAX_BYTES >> 20} MiB."
        raise RequestError(_CODE, f"{fault} Make them smaller.")
    whole = {"schemaVersion": "openpond.trainingGraderSet.v1", "graders": file.graders}
    hashes = (canonical_hash(whole), *map(release_hash, file.graders[:1]))
    return BundledGraders(graders=graders, hashes=hashes, composer=composer)


def _texts_named_in(value: Any, files: Mapping[str, bytes]) -> Iterator[tuple[str, str]]:
    """Yields each verifier and rubric that is a file of the bundle, once its hash is checked."""
    match value:
        case {"module": str(path)} if (path := path.removeprefix("./")) in files:
            yield path, _text(files, path)
        case {"verifierRef": {"path": str(path)} as ref} | {
            "rubricRef": {"path": str(path)} as ref
        } if path in files:
            text = _text(files, path)
            if ref.get("contentHash") not in (None, sha256(files[path]), release_hash(text)):
                message = f"{path!r:.200} does not match the contentHash that its grader gives."
                raise RequestError(_CODE, f"{message} Build the bundle again.")
            yield path, text
        case dict() | list():
            for inner in value.values() if isinstance(value, dict) else value:
                yield from _texts_named_in(inner, files)


def _text(files: Mapping[str, bytes], path: str) -> str:
    try:
        return files[path].decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError(_CODE, f"{path!r:.200} is not UTF-8 text. Save it as UTF-8.") from None
