"""The hardware that jobs can have."""

import functools
import re
from importlib.metadata import version

from millpond_platform.contracts.canonical import canonical_hash
from millpond_platform.contracts.common import Document
from millpond_platform.contracts.compute import Catalog, CatalogOffering
from millpond_platform.contracts.wire import timestamp
from millpond_platform.pricing.money import dollars, microdollars
from millpond_platform.runs.execution import Hardware
from millpond_platform.runs.folder import Placement
from millpond_platform.runs.memory import GIB

_CATALOG_SECONDS = 300
_RUNTIME_PACKAGES = ("millpond", "torch", "transformers", "peft", "deepspeed", "ray")


class Offering(Document):
    id: str
    gpu_type: str
    gpu_count: int
    provider: str
    region: str
    hourly_rate: int
    hardware: Hardware
    placement: Placement

    @property
    def cohort(self) -> str:
        """Runs calibrate each other only on the same hardware and runtime."""
        kind = [self.hardware.device, self.hardware.name, self.hardware.cores, self.gpu_count]
        return canonical_hash([kind, runtime_hash()])

    @property
    def is_h100_hbm3(self) -> bool:
        return bool(re.search(r"H100.*HBM3", self.gpu_type))


class Stock(Document):
    """The offerings draw on one pool of GPUs. A machine that has none counts as one."""

    offerings: tuple[Offering, ...]
    gpus: int

    def find(self, name: str) -> Offering | None:
        return next((offering for offering in self.offerings if offering.id == name), None)


def local_stock(hardware: Hardware, gpus_by_node: list[int], hourly_usd: float) -> Stock:
    most = max(gpus_by_node, default=0)
    is_real = hardware.device == "cuda"
    return Stock(
        offerings=tuple(
            Offering(
                id=f"local-gpu-{count}" if most else "local-cpu",
                gpu_type=hardware.name if is_real else "CPU",
                gpu_count=count,
                provider="local",
                region="local",
                hourly_rate=microdollars(hourly_usd) * count,
                hardware=hardware.share(count, max(most, 1)),
                placement=Placement(resource="GPU" if most else "CPU"),
            )
            for count in ((1, 2) if most > 1 else (1,))
        ),
        gpus=max(sum(gpus_by_node), 1),
    )


def catalog(stock: Stock, gpus_in_use: int, now: float) -> Catalog:
    def listed(offering: Offering) -> CatalogOffering:
        free = (stock.gpus - gpus_in_use) // offering.gpu_count
        return CatalogOffering(
            availability_id=offering.id,
            gpu_type=offering.gpu_type,
            provider=offering.provider,
            region=offering.region,
            data_center_id=None,
            gpu_count=offering.gpu_count,
            gpu_memory_gb=round(offering.hardware.memory_bytes / GIB, 1),
            stock_status="High" if free > 1 else "Medium" if free == 1 else "Low",
            compute_hourly_usd=dollars(offering.hourly_rate),
            disk_hourly_usd=0,
            total_hourly_usd=dollars(offering.hourly_rate),
        )

    return Catalog(
        observed_at=timestamp(now),
        expires_at=timestamp(now + _CATALOG_SECONDS),
        worker_image_digest=f"sha256:{runtime_hash()}",
        supported_lora_ranks=list(range(1, 257)),
        offerings=list(map(listed, stock.offerings)),
    )


@functools.cache
def runtime_hash() -> str:
    """Stands for the worker's image: the versions that decide a run's bytes and speed."""
    return canonical_hash({name: version(name) for name in _RUNTIME_PACKAGES})
