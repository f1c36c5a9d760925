"""The client reads a parent's LoRA settings without loading its weights."""

import pytest
from peft import LoraConfig, get_peft_model

from millpond.parents import adapter_folder, settings_of
from millpond_platform.common.errors import ParentError
from millpond_platform.spec.inheritance import inherited
from support.models import build_model


def test_a_mode_inherits_from_a_peft_folder_and_a_damaged_one_is_refused(tmp_path):
    lora = LoraConfig(r=4, lora_alpha=6, use_rslora=True, target_modules=r".*\.[qv]_proj")
    get_peft_model(build_model("llama"), lora).save_pretrained(tmp_path / "adapter")
    parent = settings_of(adapter_folder(str(tmp_path)))
    shared = {"rank": 4, "alpha": 6, "rslora": True, "target_modules": ["q_proj", "v_proj"]}
    assert inherited(parent, {"adapter_mode": "shared"}) == shared
    assert inherited(parent, {"adapter_mode": "sequential_merge"}) == {"rank": 4}
    assert (
        inherited(parent, {}) == inherited(parent, {"adapter_mode": "shared", "full": True}) == {}
    )

    (tmp_path / "adapter/adapter_model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(ParentError, match="cannot be read"):
        settings_of(adapter_folder(str(tmp_path)))
