"""Writes the folder that a run publishes: an adapter or a model, for the stock libraries."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file

from millpond_platform.common.hashes import combined_sha256, file_sha256, sha256
from millpond_platform.models import layout
from millpond_platform.models.files import ModelFiles
from millpond_platform.results.adapter import (
    BUCKET_HEAD_FILE,
    GENERATION_CONFIG,
    PLAN_FILE,
    VALUE_HEAD_FILE,
    WEIGHTS_FILE,
)
from millpond_platform.results.result import Findings
from millpond_platform.runs import model_card
from millpond_platform.runs.adapter_files import adapter_file
from millpond_platform.runs.folder import Run
from millpond_platform.runs.model_card import AdapterRecord
from millpond_platform.runs.padding import set_pad_token
from millpond_platform.runs.tensor_files import Streamed, Weights
from millpond_platform.runs.tokenizer_files import copy_tokenizer
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.targets import BUCKET_HEAD, HEADS, SCORE_HEAD, VALUE_HEAD
from millpond_train.engine.engine import DeepSpeedEngine
from millpond_train.model.loaded_model import DTYPES, LoadedModel, published_config
from millpond_train.model.saving import save_as_published
from millpond_train.model.vocabulary import put_in


@dataclass(frozen=True)
class Publisher:
    run: Run
    engine: DeepSpeedEngine
    base_files: ModelFiles
    tokenizer: Any
    findings: Findings

    def write_adapter(self, folder: Path, trained: Weights, parent: Weights) -> AdapterRecord:
        plan, weights = self._plan, adapter_file(self.run.plan, trained, parent)
        config = published_config(layout.empty_model(self.engine.model.base.config), plan)
        # PEFT refuses dropout in an adapter that has experts.
        config.lora_dropout = 0 if config.target_parameters else plan.own_lora.dropout
        config.base_model_name_or_path, config.revision = plan.base_model.id, self.base_files.commit
        vars(config).update(plan.peft_settings)
        config.save_pretrained(str(folder))
        (folder / WEIGHTS_FILE).write_bytes(weights)
        return self._describe(folder, trained, sha256(weights), {})

    def write_model(
        self, folder: Path, trained: Iterable[Streamed], heartbeat: Callable[[], None]
    ) -> AdapterRecord:
        """Writes the model in the precision that it was trained and evaluated in.

        The base is loaded again on the host, since training has dropped any towers.
        """
        plan, dtype = self.run.plan, DTYPES[self.engine.execution.precision]
        cpu, heads = torch.device("cpu"), Weights()
        model = LoadedModel(plan, cpu, dtype, self.base_files.folder, towers=True).base
        put_in(model, plan.vocabulary, {})
        for one in trained:
            heartbeat()
            if one.name in HEADS:
                heads[one.name] = one.whole()
                continue
            weight = model.get_parameter(one.name)
            pieces = [torch.tensor(piece).to(dtype) for piece in one.pieces]
            weight.data = torch.cat(pieces).view(one.shape)
        score = torch.tensor(heads[SCORE_HEAD]).to(dtype) if plan.heads else None
        save_as_published(model, self.base_files, folder, plan, score)
        hashes = {}
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                hashes[path.name] = file_sha256(file)
            heartbeat()
        return self._describe(folder, heads, combined_sha256(hashes), hashes)

    @property
    def _plan(self) -> Plan:
        plan = self.run.plan.for_publication()
        return plan.with_base_named(self.run.model_name or self.base_files.id)

    def _describe(
        self, folder: Path, heads: Weights, digest: str, files: dict[str, str]
    ) -> AdapterRecord:
        """Adds all that is needed to prompt the model, and how it was made."""
        plan = self._plan
        if BUCKET_HEAD in heads:  # stock transformers has no place for it
            save_file({BUCKET_HEAD: heads[BUCKET_HEAD]}, folder / BUCKET_HEAD_FILE)
        if VALUE_HEAD in heads:
            save_file({VALUE_HEAD: heads[VALUE_HEAD] * plan.value_gain}, folder / VALUE_HEAD_FILE)
        self.tokenizer.save_pretrained(folder)
        copy_tokenizer(
            Path(self.tokenizer.name_or_path), folder, plan.added_tokens, is_merged=plan.is_full
        )
        if plan.heads:
            set_pad_token(folder, plan)
        generation = self.engine.model.base.generation_config.to_diff_dict()
        generation["eos_token_id"] = list(plan.stop_token_ids)
        (folder / GENERATION_CONFIG).write_text(json.dumps(generation, indent=2) + "\n")
        record = AdapterRecord(
            adapter_sha256=digest,
            files=files,
            precision=self.engine.execution.precision,
            versions=model_card.installed_versions(),
            answer_regex=self.run.settings.answer_regex,
            findings=self.findings,
        )
        (folder / PLAN_FILE).write_bytes(plan.to_json())
        (folder / model_card.RECORD_FILE).write_bytes(record.to_json())
        base = self.base_files.folder
        card = model_card.model_card(plan, record, folder, base, is_merged=plan.is_full)
        (folder / model_card.CARD_FILE).write_text(card, encoding="utf-8")
        return record
