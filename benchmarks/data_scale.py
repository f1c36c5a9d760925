"""How `millpond check` scales with the file, and its speed against TRL's own preparation.

    python benchmarks/data_scale.py FOLDER_WITH_GSM8K

It writes a file of about 1 GB to the temporary folder. Run it with nothing else running.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from workloads import long_reply

TRL = """
import sys, tempfile, time
from datasets import load_dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

name, file = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    # One thin layer stands in for the model, whose loading is no part of the preparation.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, num_hidden_layers=1))
    rows = load_dataset("json", data_files=file, split="train", cache_dir=folder)
    config = SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", dataset_num_proc=2)
    tokenizer = AutoTokenizer.from_pretrained(name)
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
"""


def write_chats(path: Path, folder: Path, count: int) -> Path:
    """Two-turn chats of about 1 kB. Every message is numbered, so that no text repeats."""
    problems = [row["messages"] for row in long_reply(folder, 7000)]
    with path.open("w") as file:
        for number in range(count):
            turns = problems[number % len(problems)] + problems[number * 31 // 7 % len(problems)]
            messages = [turn | {"content": f"{number}. {turn['content']}"} for turn in turns]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def timed(command: list[str | Path]) -> tuple[float, float]:
    """The whole process's seconds and peak GB, with nothing cached."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        environment = os.environ | {"MILLPOND_HOME": home, "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode()[-3000:])
        return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k_train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--rows", type=int, default=100_000, help="the large file has ten times more"
    )
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    check = [Path(sys.executable).with_name("millpond"), "check", "--model", options.model]
    check += ["--max-examples", str(options.rows)]

    def show(label: str, file: Path, seconds: float, peak: float) -> None:
        size = file.stat().st_size / 1e9
        print(f"{label:<28}{size:6.2f} GB file{seconds:8.1f} s{peak:6.2f} GB peak", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        small = write_chats(Path(scratch, "small.jsonl"), options.data, options.rows)
        ours, ratios = [], []
        for _ in range(options.rounds):
            mine, theirs = (
                timed([*check, small]),
                timed([sys.executable, "-c", TRL, options.model, small]),
            )
            show(f"Millpond, {options.rows:,} rows", small, *mine)
            show(f"TRL, {options.rows:,} rows", small, *theirs)
            ours.append(mine[0])
            ratios.append(theirs[0] / mine[0])
        large = write_chats(Path(scratch, "large.jsonl"), options.data, 10 * options.rows)
        seconds, peak = timed([*check, large])
        show(f"Millpond, of {10 * options.rows:,} rows", large, seconds, peak)
    print(f"{median(ratios):.2f}x the speed of TRL ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"Ten times the rows take {seconds / median(ours):.1f}x as long")


if __name__ == "__main__":
    main()
