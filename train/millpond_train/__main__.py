"""The Ray job that the service submits: `python -m millpond_train FOLDER ATTEMPT`."""

import sys

from millpond_platform.runs.folder import RunFolder
from millpond_platform.settings import read_settings
from millpond_train.cluster import SharedRay, joined
from millpond_train.process import exit_at

_SECONDS_FOR_RAY_TO_NOTICE = 3.5


def main(location: str, attempt: int) -> int:
    folder, wait_seconds = RunFolder(location), read_settings().worker_wait_seconds
    run = folder.run()
    if run.cap:
        exit_at(run.cap.deadline - _SECONDS_FOR_RAY_TO_NOTICE)
    with joined(wait_seconds):
        from millpond_train.driver import run_attempt  # only now may Ray Train be imported

        error = run_attempt(folder, attempt, run, SharedRay(), wait_seconds, lambda _: None)
    result = folder.end_attempt(run.plan, error)
    print(error or f"Trained {result.steps:,} steps.")
    return 1 if error else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
