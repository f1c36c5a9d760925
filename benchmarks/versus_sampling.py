"""Alternates `millpond train --method grpo` with TRL's GRPOTrainer, on the same prompts.

    python benchmarks/versus_sampling.py FOLDER_WITH_THE_DATA [--teacher MODEL]

With a teacher, it alternates `--method opd` with TRL's DistillationTrainer.

Each side samples its own replies. The reward differs within every group, so that Millpond cannot
leave a group out. Run it with nothing else running.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from millpond_platform.planning.order import rows_of
from millpond_platform.runs.folder import RunFolder
from millpond_train.cluster.worker_variables import CPU_WORKER
from versus_peers import MODEL, Measurement, run_millpond, run_peer, write_job
from workloads import PROMPTS, write_rows

REWARD = f"{Path(__file__).with_name('arbitrary_reward.py')}:arbitrary"


def measure(
    name: str, number: int, options: argparse.Namespace, scratch: Path
) -> tuple[Measurement, Measurement]:
    count = options.steps * options.batch_size
    held_out, *rows = PROMPTS[name](options.data, 1 + (number + 1) * count)
    data, out = write_rows(scratch / "train.jsonl", rows[-count:]), scratch / "run"
    method = (
        ["opd", "--teacher", options.teacher] if options.teacher else ["grpo", "--reward", REWARD]
    )
    arguments = [data, "--model", options.model, "--method", *method]
    arguments += ["--batch-size", str(options.batch_size)]
    arguments += ["--eval", write_rows(scratch / "held-out.jsonl", [held_out]), "--samples", "0"]
    ours = run_millpond([*arguments, "--max-new-tokens", str(options.max_new_tokens)], out)

    folder = RunFolder(str(out))
    plan, job = folder.run().plan, write_job(out, options.micro_batch)
    tokens, steps = folder.train_tokens(plan), range(1, plan.schedule.steps + 1)
    own = {
        "steps": [
            [{"prompt": tokens.task_of(row).messages} for row in rows_of(plan.schedule, step)]
            for step in steps
        ],
        "group_size": plan.method_options.group_size,
        "max_new_tokens": options.max_new_tokens,
        "batching": options.batching,
        "teacher": options.teacher,
    }
    job.write_text(json.dumps(json.loads(job.read_text()) | own))
    # With the allocator's settings of Millpond's own workers, which make TRL faster too.
    return ours, run_peer("trl", job, CPU_WORKER)


def report(name: str, rounds: list[tuple[Measurement, Measurement]]) -> None:
    print(f"\n{name:<16}{'s a step':>10}{'peak GB':>10}{'reply tokens':>14}")
    figures = []
    for side, measured in zip(["Millpond", "TRL"], zip(*rounds, strict=True), strict=True):
        seconds = fmean(one.seconds for one in measured)
        peak = max(one.peak_bytes for one in measured)
        length = fmean(step["replyTokens"] for one in measured for step in one.steps[1:])
        print(f"{side:<16}{seconds:10.2f}{peak / 1e9:10.2f}{length:14.1f}")
        figures.append((seconds, peak))
    (our_seconds, our_peak), (their_seconds, their_peak) = figures
    ratios = [theirs.seconds / ours.seconds for ours, theirs in rounds]
    sampling = fmean(step["samplingSeconds"] for ours, _ in rounds for step in ours.steps[1:])
    print(
        f"{their_seconds / our_seconds:.2f}x the speed ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{our_peak / their_peak:.2f}x the memory. Millpond samples for {sampling:.2f} s a step.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds the data files")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher")
    parser.add_argument("--batch-size", type=int, default=8, help="the prompts in a step")
    parser.add_argument("--work", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="at least 2; the first is not timed")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--micro-batch", type=int, default=2, help="TRL's")
    parser.add_argument(
        "--batching", type=json.loads, help="has TRL use generate_batch, with this config as JSON"
    )
    options = parser.parse_args()
    if options.steps < 2 or options.rounds < 1:
        parser.error("--steps must be at least 2, and --rounds at least 1")
    for name in options.work:
        rounds = []
        for number in range(options.rounds):
            with tempfile.TemporaryDirectory() as scratch:
                rounds.append(measure(name, number, options, Path(scratch)))
        report(name, rounds)


if __name__ == "__main__":
    main()
