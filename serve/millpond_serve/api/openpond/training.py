"""/v1/training: capabilities, the GPU catalog, estimates, and staging a bundle."""

import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from sqlalchemy.exc import IntegrityError

from millpond_platform.common.documents import timestamp
from millpond_platform.common.units import GIB, dollars
from millpond_platform.pricing.offerings import Offering, image_digest, runtime_hash
from millpond_platform.scheduler import quota
from millpond_platform.scheduler.queue import Occupancy, read_queue
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.spec.recipe import MAX_RANK
from millpond_platform.store.keys import Caller
from millpond_platform.store.owned import find_by_idempotency_key
from millpond_platform.store.tables import BundleRow, new_id
from millpond_platform.wire.openpond.bundle import ArtifactUpload, StagedArtifact
from millpond_platform.wire.openpond.catalog import (
    Capabilities,
    Catalog,
    CatalogOffering,
    capabilities,
)
from millpond_platform.wire.openpond.estimate import Estimate, EstimateRequest
from millpond_serve.api.openpond import estimates
from millpond_serve.api.openpond.bundle import verify_and_store
from millpond_serve.web.routing import Calling, Router, json_body, slow

router = Router(prefix="/v1/training", tags=["Training"])

_CATALOG_SECONDS = 300


@router.get("/capabilities")
def get_capabilities() -> Capabilities:
    return capabilities(runtime_hash(), time.time())


@router.get("/gpu-catalog")
def get_gpu_catalog(call: Calling) -> Catalog:
    with call.service.database.reading() as session:
        inventory = read_inventory(session)
        occupancy = Occupancy(inventory, read_queue(session).running)
    digests, now = (node.image_digest for node in inventory.nodes), time.time()
    in_stock = (one for one in inventory.offerings if not occupancy.is_out_of_stock(one))
    return Catalog(
        observed_at=timestamp(now),
        expires_at=timestamp(now + _CATALOG_SECONDS),
        worker_image_digest=next(digests, image_digest(call.service.settings)),
        supported_lora_ranks=list(range(1, MAX_RANK + 1)),
        offerings=[_listed(offering, occupancy) for offering in in_stock],
    )


def _listed(offering: Offering, occupancy: Occupancy) -> CatalogOffering:
    places, hardware = occupancy.places(offering), offering.hardware
    if occupancy.inventory.pools[offering.pool].cannot_grow:
        places = min(places, 1)
    sharers = 1 if hardware.device == "cuda" else offering.gpu_count
    return CatalogOffering(
        availability_id=offering.id,
        gpu_type=offering.gpu_type,
        provider=offering.provider,
        region=offering.region,
        data_center_id=None,
        gpu_count=offering.gpu_count,
        gpu_memory_gb=round(hardware.memory_bytes / sharers / GIB, 1),
        stock_status="High" if places > 1 else "Medium" if places else "Low",
        compute_hourly_usd=dollars(offering.hourly_rate),
        disk_hourly_usd=0,
        total_hourly_usd=dollars(offering.hourly_rate),
    )


@router.post("/artifacts", openapi_extra=json_body(ArtifactUpload))
async def stage_artifact(call: Calling) -> StagedArtifact:
    """Verifies and keeps a training bundle, or a reward model's groups. It starts nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        body = Path(scratch, "body")
        async with await anyio.open_file(body, "wb") as file:
            async for piece in call.request.stream():
                await file.write(piece)
        return await call.slowly(_stage, call.service, call.caller, body)


@router.post("/estimates")
@slow
def estimate(call: Calling, body: EstimateRequest) -> Estimate:
    """Prices the exact plan. It launches nothing and reserves nothing."""
    return estimates.quote(call.service, call.caller, body).estimate


def _stage(service: Service, caller: Caller, body: Path) -> StagedArtifact:
    quota.check_room(service, caller.team, body.stat().st_size, "The bundle takes")
    with service.sandbox.turn(caller.team):
        work = partial(verify_and_store, body, service.storage(caller.team).location)
        kind, key, content_hash, manifest, contents = service.sandbox.run(work)
    with suppress(IntegrityError), service.database.writing() as session:
        session.add(
            BundleRow(
                id=new_id("bundle"),
                team=caller.team,
                user=caller.user,
                created_at=time.time(),
                idempotency_key=key,
                content_hash=content_hash,
                manifest_hash=manifest.content_hash,
                size=body.stat().st_size,
                contents=contents.model_dump(),
            )
        )
    with service.database.reading() as session:
        row = find_by_idempotency_key(session, BundleRow, caller.team, key, content_hash)
    assert row
    return StagedArtifact(
        kind=kind,
        source_manifest=manifest,
        artifact_ref=row.id,
        content_hash=row.content_hash,
        size_bytes=row.size,
        created_at=timestamp(row.created_at),
    )
