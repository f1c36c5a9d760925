"""Jobs that follow each other on the same workers, against the same jobs on a new model."""

import shutil

import pytest

from millpond_platform.results.events import Released
from millpond_platform.runs.event_log import read_events
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.worker_group import group_kind
from support.families import save_family
from support.models import save_model
from support.rows import sum_pairs, write_jsonl
from support.runs import make_run, run_workers, train_all

SHORT = {"max_steps": 2, "batch_size": 4, "lr": 0.01, "rank": 4}
UNUSUAL = {
    "rank": 8,
    "seed": 3,
    "target_modules": ["q_proj", "lm_head"],
    "recipe": {"millpond": {"activationCheckpointing": True}},
}
ROWS = {"add_tokens": ["What is", "1"]}  # a spare row, and one that the base uses
BY_IDS = "def by_ids(completion_ids, **_):\n    return [ids[0] / 512 for ids in completion_ids]\n"
GROUPS = ("every method", "two workers", "nf4 experts", "hybrid")


@pytest.fixture(scope="module")
def groups(tmp_path_factory, tiny_model, sums):
    """For each group: what its process saw, and each of its runs beside a cold twin."""
    root = tmp_path_factory.mktemp("warm")
    pairs = write_jsonl(root / "pairs.jsonl", sum_pairs(12))
    grader = {"kind": "function", "name": "by_ids", "function": "by_ids", "source": BY_IDS}
    graded = {"recipe": {"millpond": {"graders": [grader]}}}
    grpo = {"method": "grpo", "max_new_tokens": 4, "group_size": 2} | graded
    teacher = save_model(root / "teacher", "gemma2")
    two = {"workers": 2, "precision": "bf16"}
    nf4 = {"quantize": "nf4"}
    wanted = {
        "every method": [
            (tiny_model, sums, UNUSUAL),
            (tiny_model, pairs, {"method": "dpo"}),
            (tiny_model, pairs, {"method": "reward_model"}),
            (tiny_model, sums, grpo | ROWS | {"kl": 0.1}),
            (tiny_model, sums, {"reference": True}),
            (tiny_model, sums, {"method": "opd", "teacher": str(teacher), "max_new_tokens": 4}),
            (tiny_model, sums, {"dropout": 0.2, "samples": 1}),
        ],
        "two workers": [(tiny_model, sums, two | own) for own in (UNUSUAL, {"dropout": 0.2})],
        "nf4 experts": [
            (experts := save_family(root / "experts", "gpt-oss"), sums, nf4 | ROWS | {"rank": 8}),
            (experts, sums, nf4),
        ],
        "hybrid": [
            (hybrid := save_family(root / "hybrid", "Qwen3.5"), sums, {"rank": 8}),
            (hybrid, sums, {}),
            (hybrid, sums, {"lr": 0.02}),
        ],
    }
    warm = {
        name: [
            make_run(root / f"warm-{number}-{turn}", model, data, **SHORT | options)
            for turn, (model, data, options) in enumerate(runs)
        ]
        for number, (name, runs) in enumerate(wanted.items())
    }
    cold = {
        name: [RunFolder(shutil.copytree(str(one), f"{one}-cold")) for one in folders[1:]]
        for name, folders in warm.items()
    }
    train_all([folder for folders in cold.values() for folder in folders])

    seen = {}
    for workers in (1, 2):
        own = {n: runs for n, runs in warm.items() if runs[0].run().execution.workers == workers}
        for folder in (folder for folders in own.values() for folder in folders):
            folder.begin_attempt(folder.run())
        jobs = [([*map(str, folders)], 1) for folders in own.values()]
        seen |= zip(own, run_workers(workers, jobs, root, "group_worker.py"), strict=True)
    return {name: (seen[name], warm[name], cold[name]) for name in GROUPS}


@pytest.mark.parametrize("name", GROUPS)
def test_a_warm_job_gives_a_cold_jobs_bytes(name, groups):
    seen, warm, cold = groups[name]
    teachers = sum(bool(folder.run().plan.teacher) for folder in warm)
    assert (seen["loads"] - teachers, len({group_kind(one.run()) for one in warm})) == (1, 1)
    for ours, theirs in zip(warm[1:], cold, strict=True):
        result, expected = ours.end_attempt(ours.run().plan, None), theirs.result()
        assert result.adapter_sha256 == expected.adapter_sha256 is not None
        assert result.execution == expected.execution
        assert (result.baseline_loss, result.final_loss, result.samples) == (
            expected.baseline_loss,
            expected.final_loss,
            expected.samples,
        )


@pytest.mark.parametrize("name", GROUPS)
def test_nothing_of_a_job_stays_in_the_workers(name, groups):
    seen, warm, cold = groups[name]
    assert seen["left"] == [[]] * len(warm)
    assert min(seen["peakDrops"]) > 128 << 20
    assert all(isinstance(read_events(folder.storage, 1)[-1], Released) for folder in warm)
    assert not any(isinstance(event, Released) for event in read_events(cold[0].storage, 1))


def test_the_fast_paths_are_probed_once_for_each_adapter(groups):
    probes = {name: seen["probes"] for name, (seen, _, _) in groups.items()}
    assert probes == {"every method": 6, "two workers": 2, "nf4 experts": 2, "hybrid": 2}


def test_only_runs_that_can_share_a_loaded_model_are_of_one_kind(
    groups, tiny_model, sums, tmp_path
):
    def kind(name, model=tiny_model, **options):
        return group_kind(make_run(tmp_path / name, model, sums, **SHORT | options).run())

    parent = groups["every method"][2][-1]
    merged = {"parent": parent, "adapter_mode": "sequential_merge"}
    assert kind("full", full=True, rank=None) is None
    assert kind("sharded", zero=3, workers=2) is None
    assert kind("folded", **merged) is None
    assert kind("frozen", **merged, precision="bf16") == kind("bf16", precision="bf16")
    kinds = [group_kind(warm[0].run()) for _, warm, _ in groups.values()]
    kinds += [kind("nf4", quantize="nf4"), kind("exact", deterministic=True)]
    assert len({*kinds, kind("half", precision="bf16"), kind("two", workers=2), None}) == 9
