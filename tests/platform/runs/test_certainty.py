from types import SimpleNamespace

import pytest

from millpond_platform.runs.certainty import too_few_rows


@pytest.mark.parametrize(
    ("method", "rows", "replies", "said"),
    [
        ("sft", 1, 0, "Only 1 row is held out, so the change in loss will have no interval."),
        ("sft", 4, 0, "uncertain by 1.6 times its standard deviation"),  # 3.182 / 2
        ("sft", 10, 0, None),
        ("sft", 10, 10, "up to 26 points either way, and a change of under 37 points"),
        (
            "sft",
            200,
            20,
            "20 points either way, and a change of under 28 points may be chance. Raise --samples.",
        ),
        ("sft", 200, 100, None),
        ("dpo", 20, 0, "Only 20 rows are held out, so the accuracy will be uncertain by up to 20"),
        ("dpo", 100, 0, None),
        ("sft", 0, 0, None),
    ],
)
def test_too_few_rows_are_told_with_the_width(method, rows, replies, said):
    plan = SimpleNamespace(method=method, samples=False, held_out=SimpleNamespace(rows=rows))
    note = too_few_rows(plan, replies, replies)
    assert said in note if said else note is None
