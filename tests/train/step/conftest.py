from functools import partial

import pytest
import torch

from support.steps import load_adapted

DEVICES = [torch.device(name) for name in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]]


@pytest.fixture(params=DEVICES, ids=str)
def device(request):
    return request.param


@pytest.fixture
def load(tmp_path, device):
    return partial(load_adapted, tmp_path, device)
