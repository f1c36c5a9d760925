"""Notes what a user of a method that teaches itself may not expect of the data."""

from collections.abc import Iterator

from millpond_platform.common.messages import say
from millpond_platform.data.tokens import Tokens
from millpond_platform.spec.recipe import Recipe

_MANY_TOO_LONG = 0.1


def lesson_notes(recipe: Recipe, tokens: Tokens) -> Iterator[str]:
    room = recipe.millpond.method_options.max_new_tokens
    longer = sum(len(lesson.answer) > room for lesson in tokens.each_lesson())
    if longer > _MANY_TOO_LONG * tokens.rows:
        yield say(
            "In {longer:,} of {rows:,} prompts the teacher is shown a reply of over {room:,} "
            "tokens. The student's are cut off there, so to teach how such a reply ends, raise "
            "{--max-new-tokens}.",
            longer=longer,
            rows=tokens.rows,
            room=room,
        )
