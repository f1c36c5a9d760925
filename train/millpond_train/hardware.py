"""Looks at the machine that this process is on."""

import platform
import resource
import sys

import torch

from millpond_platform.runs.execution import Hardware
from millpond_train import ray_internals


def probe() -> Hardware:
    cores = ray_internals.usable_cores()
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        return Hardware("cuda", gpu.name, gpu.total_memory, gpu.major >= 8, cores)
    # Not oneDNN's or DeepSpeed's word: both say yes where bf16 is emulated, and much slower.
    cpu = torch.cpu.get_capabilities()
    native_bf16 = bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    name = str(cpu.get("cpu_name") or platform.machine())
    return Hardware("cpu", name, ray_internals.usable_memory_bytes(), native_bf16, cores)


def peak_host_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peak_device_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak_host_bytes()
