"""Words what only SDPO's teacher reads: a reply that succeeded, or a grader's feedback."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from millpond_platform.chat.reply_formats import without_thought
from millpond_platform.packing.samples import Sample
from millpond_platform.spec.plan import Plan

SOLUTION = "\n\nThis reply to it is correct:\n\n"
FEEDBACK = "\n\nAn earlier reply to it failed, with this feedback:\n\n"
CLOSING = "\n\nNow give a correct reply of your own."


def advice_tokens(tokenizer: Any, plan: Plan, advice: Sample | str) -> NDArray[np.int32]:
    """Returns the tokens to add to the user's turn. Long feedback is cut to a reply's length."""

    def encoded(text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(tokenizer(text, **options)["input_ids"])

    opening, text = FEEDBACK, advice
    if not isinstance(text, str):
        ids = text.tokens[: len(text.tokens) - (not text.is_cut)].tolist()
        opening, text = SOLUTION, without_thought(tokenizer.decode(ids))
    body = encoded(text.strip())[: plan.reply_room]
    return np.array([*encoded(opening), *body, *encoded(CLOSING)], np.int32)
