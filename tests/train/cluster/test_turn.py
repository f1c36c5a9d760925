"""The driver's deadline, when a sweep raises the cap of a running attempt."""

from unittest.mock import Mock

from millpond_platform.results.result import Failure
from millpond_platform.runs.folder import Cap
from millpond_platform.system.settings import Settings
from millpond_train.cluster import turn
from support.runs import make_run


def test_the_workers_learn_of_more_time_only_after_the_driver(
    tiny_model, sums, tmp_path, monkeypatch
):
    def exit_at(deadline):
        return timers.setdefault(deadline + 3.5, Mock())

    def extend(cap):
        extended.append((cap.deadline, folder.raised_cap(1, "accepted", first)))

    timers, extended = {}, []
    monkeypatch.setattr(turn, "exit_at", exit_at)
    monkeypatch.setattr(turn, "_SECONDS_BETWEEN_POLLS", -1)
    parts = ("release", "publication", "checkpoint", "evaluation", "step")
    seconds = {f"{part}_seconds": 1 for part in parts}
    first = Cap(deadline=100, failure=Failure(code="cap", message=""), may_rise=True, **seconds)
    folder = make_run(tmp_path / "run", tiny_model, sums)
    folder.begin_attempt(folder.run().model_copy(update={"cap": first}))
    driver = turn.Turn(str(folder), 1, Settings.read())
    for deadline in (200, 200, 150):
        folder.write_raised_cap(1, "offered", first.model_copy(update={"deadline": deadline}))
        driver.follow_cap(extend)
    folder.storage.write("attempts/1/offered-cap.json", b"{")
    driver.follow_cap(extend)
    driver.end(None)
    assert {at: timer.cancel.called for at, timer in timers.items()} == {100: True, 200: False}
    assert (extended, folder.raised_cap(1, "accepted", first).deadline) == ([(200, None)], 200)
