"""Alternates `millpond train`, Ray and DeepSpeed included, with tuned peers on the same examples.

    python benchmarks/versus_peers.py FOLDER_WITH_THE_DATA

Run it with nothing else running. Only the ratios carry over from one minute to the next.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from millpond_platform.packing.forest import Example
from millpond_platform.packing.seeds import derived_seed
from millpond_platform.planning.order import rows_of
from millpond_platform.runs.folder import RunFolder
from workloads import WORKLOADS, write_rows

PEERS = {"peft": "transformers + PEFT", "trl": "TRL SFTTrainer"}
MILLPOND = Path(sys.executable).with_name("millpond")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Measurement:
    steps: list[dict[str, float]]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        """A step, leaving out the first: it pays for touching new memory."""
        return sum(step["seconds"] for step in self.steps[1:]) / (len(self.steps) - 1)


def run(command: list[str | Path], scratch: Path, settings: Mapping[str, str] = {}) -> None:
    environment = {**os.environ, **settings} | {
        "MILLPOND_HOME": str(scratch),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")


def run_millpond(arguments: list[str | Path], out: Path) -> Measurement:
    run([MILLPOND, "train", *arguments, "--out", out], out.parent)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Measurement(steps, json.loads((out / "result.json").read_text())["peakMemoryBytes"])


def run_peer(name: str, job: Path, settings: Mapping[str, str] = {}) -> Measurement:
    result = job.with_name("peer-result.json")
    script = Path(__file__).with_name("peer.py")
    run([sys.executable, script, name, job, result], job.parent, settings)
    return Measurement(**json.loads(result.read_text()))


def write_job(out: Path, micro_batch: int = 1) -> Path:
    """What Millpond has just trained, for a peer to train again."""
    folder = RunFolder(str(out))
    plan, execution = folder.run().plan, folder.run().execution
    tokens, numbers = folder.train_tokens(plan), range(1, plan.schedule.steps + 1)
    steps = [
        [
            one
            for row in rows_of(plan.schedule, number)
            for one in in_trls_form(plan.method, tokens.examples_of([row]))
        ]
        for number in numbers
    ]
    lora = plan.lora
    job = {
        "model": plan.base_model.id,
        "method": plan.method,
        "lora": lora
        and {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": lora.target_modules},
        "seed": derived_seed("adapter", plan.optimizer.seed),
        "rates": [plan.schedule.learning_rate(number) for number in numbers],
        "steps": steps,
        "micro_batch": micro_batch,
        **execution.model_dump(include={"device", "precision", "threads"}),
    }
    (out / "peer-job.json").write_text(json.dumps(job))
    return out / "peer-job.json"


def in_trls_form(method: str, row: list[Example]) -> list[dict[str, list[int]]]:
    if method == "sft":
        labels = (np.where(one.trained, one.tokens, -100).tolist() for one in row)
        pairs = zip(row, labels, strict=True)
        return [{"input_ids": one.tokens.tolist(), "labels": own} for one, own in pairs]
    if method in ("grpo", "opd"):  # whose trainers tokenise their prompts themselves
        return []
    chosen, rejected = row
    if method == "reward_model":
        return [{"chosen_ids": chosen.inputs.tolist(), "rejected_ids": rejected.inputs.tolist()}]
    start = int(chosen.trained.argmax())
    parts = chosen.tokens[:start], chosen.tokens[start:], rejected.tokens[start:]
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    return [{name: part.tolist() for name, part in zip(names, parts, strict=True)}]


def write_data(name: str, folder: Path, steps: int, model: str, scratch: Path) -> list[str | Path]:
    """Returns the arguments that train on it."""
    workload = WORKLOADS[name]
    count = steps * workload.rows_per_step
    rows = workload.rows(folder, count + 1)
    data = write_rows(scratch / "train.jsonl", rows[:count])
    held_out = write_rows(scratch / "held-out.jsonl", rows[count:])
    return [data, "--model", model, "--eval", held_out, "--epochs", "1", *workload.flags()]


def measure(workload: str, options: argparse.Namespace) -> dict[str, list[Measurement]]:
    rounds: dict[str, list[Measurement]] = {name: [] for name in ["millpond", *options.peers]}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = write_data(workload, options.data, options.steps, options.model, Path(scratch))
        arguments += ["--precision", options.precision] if options.precision else []
        for number in range(options.rounds):
            out = Path(scratch, f"run-{number}")
            rounds["millpond"].append(run_millpond(arguments, out))
            job = write_job(out)
            for peer in options.peers:
                rounds[peer].append(run_peer(peer, job))
            times = ", ".join(f"{name} {done[-1].seconds:.2f} s" for name, done in rounds.items())
            print(f"{workload}, round {number + 1}: {times}", file=sys.stderr)
    return rounds


def report(workload: str, rounds: dict[str, list[Measurement]]) -> None:
    seconds = {name: median(one.seconds for one in done) for name, done in rounds.items()}
    peaks = {name: max(one.peak_bytes for one in done) for name, done in rounds.items()}
    print(f"\n{workload:<22}{'s a step':>10}{'peak GB':>10}{'first loss':>12}{'last loss':>12}")
    for name, done in rounds.items():
        first, last = done[-1].steps[0]["loss"], done[-1].steps[-1]["loss"]
        label = PEERS.get(name, "Millpond")
        print(f"{label:<22}{seconds[name]:10.2f}{peaks[name] / 1e9:10.2f}{first:12.5f}{last:12.5f}")
    fastest = min(rounds.keys() & PEERS, key=seconds.__getitem__)
    pairs = zip(rounds[fastest], rounds["millpond"], strict=True)
    ratios = [theirs.seconds / ours.seconds for theirs, ours in pairs]
    print(
        f"Against {PEERS[fastest]}, the fastest peer: {median(ratios):.2f}x the speed "
        f"({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{peaks['millpond'] / peaks[fastest]:.2f}x the memory",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds the workloads' files")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="of both sides")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="at least 2; the first is not timed")
    options = parser.parse_args()
    if options.steps < 2 or options.rounds < 1:
        parser.error("--steps must be at least 2, and --rounds at least 1")
    for file in {WORKLOADS[name].file for name in options.workloads}:
        if not (options.data / file).exists():
            parser.error(f"{options.data} has no {file}; see docs/performance.md")
    for workload in options.workloads:
        report(workload, measure(workload, options))


if __name__ == "__main__":
    main()
