"""Gives the compiler the kernels that earlier jobs built, and stores what it builds anew."""

import logging
import os
import platform
from importlib.metadata import version
from pathlib import Path

import torch
from torch.compiler._cache import CacheInfo

from millpond_platform.common.hashes import canonical_hash, sha256
from millpond_platform.packing.fast_paths import GPU_PATHS
from millpond_platform.runs.folder import Run
from millpond_platform.runs.kernel_cache import KernelCache

_log = logging.getLogger(__name__)


class StoredBuilds:
    """No fault in here fails a run: the worker then builds its kernels, as it would have anyway.

    torch finds each kernel by a hash of its own, so a key that is too coarse only costs a build.
    """

    def __init__(self, cache: KernelCache, key: str) -> None:
        self._cache, self.key = cache, key
        self._loaded: set[str] = set()

    @classmethod
    def of(cls, run: Run, model_folder: Path) -> "StoredBuilds | None":
        """Returns None for a run that compiles nothing, or that was not given a cache."""
        cache = KernelCache.named_in(os.environ)
        if not cache or GPU_PATHS.isdisjoint(run.execution.fast_paths):
            return None
        device = int(os.environ["LOCAL_RANK"])  # which torch makes part of a kernel
        built_for = {
            "device": [device, torch.cuda.get_device_name(device)],
            "versions": [platform.python_version(), torch.__version__, version("transformers")],
            "shapes": sha256((model_folder / "config.json").read_bytes()),
            "fastPaths": sorted(run.execution.fast_paths),
            "temperature": run.plan.loss_temperature,
            "isDeterministic": run.settings.deterministic,
            "isFull": run.plan.is_full,
            "hasLogits": not run.plan.heads,
        }
        return cls(cache, canonical_hash(built_for))

    def load(self) -> None:
        try:
            if kernels := self._cache.read(self.key):
                self._loaded = _names(torch.compiler.load_cache_artifacts(kernels))
        except Exception:
            _log.warning("The stored kernels cannot be loaded.", exc_info=True)

    def save(self) -> None:
        """Stores all that this process has built or found, if any of it was not loaded."""
        try:
            kernels, listed = torch.compiler.save_cache_artifacts() or (b"", None)
            if _names(listed) - self._loaded:
                self._cache.write(self.key, kernels)
        except Exception:
            _log.warning("The kernels cannot be stored.", exc_info=True)


def _names(listed: CacheInfo | None) -> set[str]:
    return {*listed.inductor_artifacts} if listed else set()
