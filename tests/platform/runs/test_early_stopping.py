import pytest

from millpond_platform.results.events import Evaluated, Stepped
from millpond_platform.runs.history import History
from millpond_platform.spec.run_options import RunOptions


def plateau(losses, idle_steps=0, **settings):
    figures = {"loss": 1, "gradient_norm": 1, "learning_rate": 1, "tokens": 1, "seconds": 1}
    history = History([Evaluated(step=0, loss=0, seconds=1)])
    for step, loss in enumerate(losses, 1):
        metrics = {"updates": 0} if step <= idle_steps else {}
        history.add(Stepped(step=step, peak_memory_bytes=1, metrics=metrics, **figures))
        history.add(Evaluated(step=step, loss=loss, seconds=1))
    return history.plateau(range(1, len(losses) + 1), RunOptions().model_copy(update=settings))


@pytest.mark.parametrize(
    ("losses", "settings", "said"),
    [
        ([3, 4, 5, 6], {}, None),
        ([3, 4, 2, 4, 1, 4], {"early_stopping": 2}, None),
        (
            [3, 2, 2, 2.5, 1],
            {"early_stopping": 2},
            "since step 2, so training stopped early, at step 4",
        ),
        ([3, 2.9, 2.8], {"early_stopping": 2, "early_stopping_delta": 0.25}, "by 0.25 in the 2"),
        ([3, 2.8, 2.6, 2.4], {"early_stopping": 2, "early_stopping_delta": 0.25}, None),
        ([3, 3, 3], {"early_stopping": 1, "idle_steps": 3}, None),
        ([3, 3, 3], {"early_stopping": 1, "idle_steps": 1}, "since step 2,"),
    ],
)
def test_when_patience_runs_out(losses, settings, said):
    found = plateau(losses, **settings)
    assert said in found if said else found is None
