"""Plants a marker in a team's data, names, graders and replies, and finds what is left of it."""

import pyarrow as pa
from tokenizers import Tokenizer

from millpond_platform.common.errors import GraderError
from millpond_platform.grading.matching import judge
from millpond_platform.results import events
from support.rows import assistant, chat, user, write_jsonl

MARKER = "Quillfeather"
JOB = {"model": "tiny", "max_usd": 5, "epochs": 1, "batch_size": 2}
GRADER = {
    "type": "string_check",
    "name": f"says {MARKER}",
    "input": "{{ sample.output_text }}",
    "reference": MARKER,
    "operation": "like",
}


class Killed(BaseException):
    pass


def marked_data(folder):
    rows = [chat(user(f"Who is {MARKER} {n}?"), assistant(f"{MARKER} it is")) for n in range(12)]
    return write_jsonl(folder / f"{MARKER}.jsonl", rows)


def marked_job(client, folder, **options):
    marked = {"name": f"On {MARKER}", "idempotency_key": MARKER, "grader": GRADER, "samples": 1}
    return client.submit(marked_data(folder), **JOB | marked | options)


def finish(pond, job, *, fails=False, stays=False):
    """Runs the job for 100 seconds, with the marker in its replies, log, weights and error."""
    pond.tick()
    pond.tick(100)
    attempt = pond.attempt(job)
    last = attempt.run.plan.schedule.steps
    attempt.train(1, last)
    reply = events.Reply(prompt=MARKER, expected=MARKER, generated=MARKER, passed=judge("a", "a"))
    attempt.emit(
        events.Note(text=f"A grader said {MARKER}."),
        events.Evaluated(step=last, loss=1, seconds=1, rows=[(10, 10)]),
        events.Sampled(step=last, replies=[reply]),
    )
    attempt.folder.storage.write("attempts/1/ray.log", MARKER.encode())
    if fails:
        attempt.save(last - 1)
    else:
        attempt.publish(last)
    attempt.end(GraderError(f"It failed on {MARKER}.") if fails else None, stays=stays)
    pond.tick()
    return job


def remnants(pond):
    """Every file of the service, the database's among them, with the marker as text or tokens."""
    settings = pond.service.settings
    tokenizer = Tokenizer.from_file(str(settings.local_models["tiny"] / "tokenizer.json"))

    def holds_it(path):
        if path.name.endswith("-shm"):  # it has no rows, and closing it would drop SQLite's locks
            return False
        if not (content := path.read_bytes()).startswith(b"ARROW1"):
            return MARKER.encode() in content
        ids = pa.ipc.open_file(content).get_batch(0)["tokenIds"].flatten().flatten()
        return MARKER in tokenizer.decode(ids.to_pylist())

    files = (path for path in settings.home.rglob("*") if path.is_file())
    return [str(path.relative_to(settings.home)) for path in files if holds_it(path)]
