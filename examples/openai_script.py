"""A fine-tune written for OpenAI. Only the base URL, the key and the model's name are Millpond's.

pip install openai
MILLPOND_API_KEY=... python examples/openai_script.py [chats.jsonl]
"""

import json
import os
import sys
import time
from pathlib import Path

from openai import OpenAI

BASE_URL = os.environ.get("MILLPOND_URL", "http://127.0.0.1:8000") + "/v1"
API_KEY = os.environ["MILLPOND_API_KEY"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

data = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("tickets.jsonl")
client = OpenAI(base_url=BASE_URL, api_key=API_KEY)

file = client.files.create(file=data, purpose="fine-tune")
client.files.wait_for_processing(file.id)

hyperparameters = {"n_epochs": 1, "batch_size": "auto", "learning_rate_multiplier": 5}
job = client.fine_tuning.jobs.create(
    model=MODEL,
    training_file=file.id,
    suffix="first",
    method={"type": "supervised", "supervised": {"hyperparameters": hyperparameters}},
)

seen = set()
while job.status not in ("succeeded", "failed", "cancelled"):
    time.sleep(1)
    job = client.fine_tuning.jobs.retrieve(job.id)
    for event in reversed(client.fine_tuning.jobs.list_events(job.id, limit=100).data):
        if event.id not in seen:
            seen.add(event.id)
            print(event.message, flush=True)
if job.status != "succeeded":
    sys.exit(f"The job ended as {job.status}: {job.error}")

with data.open(encoding="utf-8") as rows:
    *prompt, _ = json.loads(next(rows))["messages"]
answer = client.chat.completions.create(
    model=job.fine_tuned_model, messages=prompt, temperature=0, max_completion_tokens=100
)
print(f"\n{prompt[-1]['content']}\n\n{job.fine_tuned_model} says:")
print(answer.choices[0].message.content)
