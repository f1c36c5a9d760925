"""Reads offerings from node labels, an autoscaler file or a RayCluster, and finds mistakes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from millpond_platform.common.errors import ClusterError
from millpond_platform.common.parsing import slip_in
from millpond_platform.common.units import microdollars
from millpond_platform.pricing import kuberay
from millpond_platform.pricing.offerings import (
    GPUS,
    OFFERING_LABEL,
    SIMULATED,
    Gpu,
    Offering,
    default_hourly_rate,
)
from millpond_platform.spec.execution import Hardware

_PREFIX = "millpond.io/"
GPU_LABEL, PRICE_LABEL = f"{_PREFIX}gpu", f"{_PREFIX}hourly-usd"
_REGION, _MARKET, _BOOT = (f"{_PREFIX}{name}" for name in ("region", "market", "boot-seconds"))
_KNOWN = (OFFERING_LABEL, GPU_LABEL, PRICE_LABEL, _REGION, _MARKET, _BOOT)
# Ray's schema takes any value, but it can select only on these.
_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_NUMBER = re.compile(r"[0-9]{1,5}(\.[0-9]{1,6})?")
_USUAL_BOOT_SECONDS = "300"

SIMULATED_PROVIDER = "millpond_serve.simulated.Provider"
_MAX_FILE_BYTES = 1 << 20
_GCP_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_RAY_DEFAULT_MAX_WORKERS = 2


class Labels(NamedTuple):
    offering: str
    hourly_rate: int | None  # of the whole node
    gpu: Gpu | None
    region: str | None
    is_spot: bool
    boot_seconds: float

    def rate_per_gpu(self, gpus: int) -> int | None:
        return None if self.hourly_rate is None else self.hourly_rate // gpus


def read_labels(labels: Mapping[Any, Any], where: str) -> Labels:
    def fault(key: object, rule: str) -> ClusterError:
        return ClusterError(f"{where}: labels.{key} {rule}.")

    for key, value in labels.items():
        if not isinstance(value, str):
            raise fault(key, f'is {value!r}, which is not text. Put it in quotes: "{value}"')
        if not _VALUE.fullmatch(value):
            rule = "Give up to 63 letters, digits and -_. that start and end with a letter or digit"
            raise fault(key, f"is {value!r:.80}, on which Ray cannot select. {rule}")
        if str(key).startswith(_PREFIX) and key not in _KNOWN:
            raise fault(key, f"is unknown. Did you mean {get_close_matches(key, _KNOWN, 1, 0)[0]}?")
    if OFFERING_LABEL not in labels:
        raise fault(OFFERING_LABEL, "is missing. Add it")
    for key in (PRICE_LABEL, _BOOT):
        if not _NUMBER.fullmatch(labels.get(key, "0")):
            raise fault(key, f'is {labels[key]!r}. Give a plain number, such as "2.49"')
    for key, choices in ((GPU_LABEL, list(GPUS)), (_MARKET, ["on-demand", "spot"])):
        if labels.get(key, choices[0]) not in choices:
            raise fault(key, f"is {labels[key]!r}. Choose from: {', '.join(choices)}")
    return Labels(
        offering=labels[OFFERING_LABEL],
        hourly_rate=microdollars(float(labels[PRICE_LABEL])) if PRICE_LABEL in labels else None,
        gpu=GPUS.get(labels.get(GPU_LABEL, "")),
        region=labels.get(_REGION),
        is_spot=labels.get(_MARKET) == "spot",
        boot_seconds=float(labels.get(_BOOT, _USUAL_BOOT_SECONDS)),
    )


class NodeType(NamedTuple):
    name: str
    labels: Labels
    gpu: Gpu
    gpus: int
    cores: int
    most_nodes: int


@dataclass(frozen=True)
class ClusterFile:
    document: dict[str, Any]
    node_types: tuple[NodeType, ...]  # those with GPUs
    most_nodes: int

    @property
    def is_simulated(self) -> bool:
        return bool(self.document["provider"].get("module") == SIMULATED_PROVIDER)

    @property
    def is_kubernetes(self) -> bool:
        return bool(self.document["provider"].get("type") == kuberay.PROVIDER)

    @property
    def image_digest(self) -> str | None:
        docker = self.document.get("docker") or {}
        image = str(docker.get("worker_image") or docker.get("image"))
        return next(iter(re.findall(r"@(sha256:[0-9a-f]{64})$", image)), None)

    def offering(self, kind: NodeType, simulated_on: Hardware | None) -> Offering:
        provider, labels = self.document["provider"], kind.labels
        name = SIMULATED if simulated_on else str(provider.get("type"))
        hardware, rate = kind.gpu.hardware(kind.cores), labels.hourly_rate
        return Offering(
            id=labels.offering,
            gpu_type=kind.gpu.name,
            gpu_count=kind.gpus,
            provider=f"{name}-spot" if labels.is_spot else name,
            region=labels.region or str(provider.get("region") or provider.get("location") or name),
            hourly_rate=default_hourly_rate(hardware, kind.gpus) if rate is None else rate,
            is_at_going_rate=rate is None,
            hardware=kind.gpu.simulated_on(simulated_on, kind.gpus) if simulated_on else hardware,
            pool=labels.offering,
            boot_seconds=labels.boot_seconds,
        )


def read_cluster_file(path: Path) -> ClusterFile:
    document = _load(path)
    types = _mapping(document, "available_node_types", str(path))
    provider = _mapping(document, "provider", str(path)).get("type")
    noun = "group" if provider == kuberay.PROVIDER else "node type"
    most = _count(document, "max_workers", _RAY_DEFAULT_MAX_WORKERS, f"{path}: ")
    if (head := document.get("head_node_type")) not in list(types):
        raise ClusterError(f"{path}: head_node_type is {head!r}. Choose from: {list(types)}.")
    _check_idle_timeout(document, f"{path}: ")
    if document.get("docker"):
        _mapping(document, "docker", str(path))
    found: dict[str, NodeType] = {}
    for name in types:
        where = f"{path}, {noun} {name}"
        entry = _mapping(types, name, f"{path}, available_node_types")
        if provider == "gcp" and not _GCP_LABEL.fullmatch(str(name)):
            raise ClusterError(f"{where}: GCP makes the name a label. Use only a-z, 0-9, - and _.")
        if not (kind := _node_type(name, entry, most, where, is_head=name == head)):
            continue
        if (other := found.setdefault(kind.labels.offering, kind)) is not kind:
            raise ClusterError(
                f"{where}: labels.{OFFERING_LABEL} is that of {other.name} too. Change one."
            )
    if not found:
        raise ClusterError(f"{path}: no node type has resources.GPU and labels. Add one.")
    return ClusterFile(document, tuple(found.values()), most)


def _node_type(
    name: str, entry: dict[str, Any], most: int, where: str, *, is_head: bool
) -> NodeType | None:
    resources, given = (_mapping(entry, key, where, {}) for key in ("resources", "labels"))
    gpus = _count(resources, "GPU", 0, f"{where}: resources.")
    if not gpus and OFFERING_LABEL not in given:
        return None
    if is_head:
        raise ClusterError(f"{where}: resources.GPU and offerings are for workers. Move them.")
    if gpus not in (1, 2):
        raise ClusterError(f"{where}: resources.GPU is {gpus}. A job takes a node: give 1 or 2.")
    labels = read_labels(given, where)
    if not labels.gpu:
        raise ClusterError(f"{where}: labels.{GPU_LABEL} is missing. Give: {', '.join(GPUS)}.")
    most_nodes = _count(entry, "max_workers", most, f"{where}: ")
    if _count(entry, "min_workers", 0, f"{where}: ") > most_nodes:
        raise ClusterError(f"{where}: min_workers is above max_workers. Lower it.")
    if not (cores := _count(resources, "CPU", 0, f"{where}: resources.")):
        raise ClusterError(f"{where}: resources.CPU is missing. Give the machine's cores.")
    _check_idle_timeout(entry, f"{where}: ")
    return NodeType(name, labels, labels.gpu, gpus, cores, min(most_nodes, most))


def _check_idle_timeout(section: dict[str, Any], where: str) -> None:
    for key, least in (("idle_timeout_minutes", 1), ("idle_timeout_s", 60)):
        if not isinstance(value := section.get(key, least), int | float) or value < least:
            raise ClusterError(
                f"{where}{key} is {value!r}, so a node could go while a job is starting on it. "
                f"Give at least {least}."
            )


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ClusterError(f"Cannot read the cluster file {path}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ClusterError(
            f"{path} is over 1 MiB, which is too large for a cluster file. Check the path."
        )
    try:
        documents = [one for one in YAML(typ="safe", pure=True).load_all(content) if one]
    except (ValueError, YAMLError, RecursionError) as error:
        cause = slip_in(content.decode("utf-8-sig", "replace"), error) or error
        raise ClusterError(f"{path} is not valid YAML in UTF-8: {cause}") from None
    if kuberay.is_manifest(documents):
        return kuberay.autoscaler_file_of(documents, str(path))
    if len(documents) != 1 or not isinstance(document := documents[0], dict):
        raise ClusterError(
            f"{path} is not a cluster file: it needs available_node_types, or a RayCluster."
        )
    if _mapping(document, "provider", str(path)).get("type") == kuberay.PROVIDER:
        raise ClusterError(
            f"{path}: KubeRay reads no autoscaler file. Give the manifest of the RayCluster "
            "itself, as in deploy/kuberay.yaml."
        )
    return document


def _mapping(section: dict[str, Any], key: str, where: str, default: Any = None) -> dict[str, Any]:
    if not isinstance(value := section.get(key, default), dict):
        raise ClusterError(
            f"{where}: {key} must be a mapping of keys to values. Add or correct it."
        )
    return value


def _count(section: dict[str, Any], key: str, default: int, where: str) -> int:
    value = section.get(key, default)
    if type(value) is not int or value < 0:
        raise ClusterError(f"{where}{key} is {value!r:.80}. Give a whole number, without quotes.")
    return value
