"""What `millpond check` reports about the data. Reading it needs no tokenizer."""

import json
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from typing import Annotated, Any, Literal, NamedTuple

from millpond_platform.common.documents import UNLESS_USED, Document, Text
from millpond_platform.common.sources import SourceCounts
from millpond_platform.common.tasks import Task
from millpond_platform.results.result import Failure
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.methods import MethodName

_ENDS = 100  # characters
_ADVICE = "\n\n(Here goes another reply of the group that succeeded, or else feedback.)"


class Place(NamedTuple):
    file: str
    line: int  # from 1
    unit: str = "line"  # or "row", where the format has no lines

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


class LengthBand(Document):
    up_to: int
    examples: int


class PreferenceCounts(Document):
    """The first three count rows that are left out, for having nothing to teach."""

    equal_rows: int
    equal_once_cut_rows: int
    tied_rows: int
    cut_replies: int
    true_rows: int | None = omitted_at(None)  # of KTO
    false_rows: int | None = omitted_at(None)


class TeacherCounts(Document):
    """Of the prompts of a model that teaches itself."""

    tokens: int
    longest: int
    advice_room: int = omitted_at(0)  # the most tokens that SDPO adds to each


class Summary(Document):
    shapes: list[str]
    rows_read: int
    rows: int
    examples: int
    tokens: int
    trained_tokens: int
    trimmed_rows: int
    duplicate_rows: int
    lengths: list[LengthBand]
    preferences: Annotated[PreferenceCounts | None, UNLESS_USED] = None
    answered_rows: int | None = omitted_at(None)  # prompts that have an expected answer
    teacher: TeacherCounts | None = omitted_at(None)


class Located(Document):
    file: str
    line: int
    unit: str

    @property
    def place(self) -> Place:
        return Place(self.file, self.line, self.unit)


class BadRow(Located):
    field: str | None
    message: Text


class CommonFault(BadRow):
    """The first of the bad rows whose messages differ only in their numbers."""

    rows: int
    next_lines: list[int]

    @property
    def places(self) -> str:
        """Returns `a.csv, line 4`, or `250 rows (a.csv, lines 4, 9, 12 and 247 more)`."""
        if self.rows == 1:
            return str(self.place)
        lines = [self.line, *self.next_lines]
        more = f" and {self.rows - len(lines):,} more" * (self.rows > len(lines))
        listed = f"{self.unit}{'s' * bool(self.next_lines)} {', '.join(map(str, lines))}"
        return f"{self.rows:,} rows ({self.file}, {listed}{more})"


class Stretch(NamedTuple):
    """Neighbouring tokens that are all trained, or all not. A teacher's help is marked so too."""

    text: str
    is_trained: bool


class ShownText(Document):
    """An example or a part of one, decoded to text, in stretches that are trained on or not."""

    place: str
    tokens: int
    trained_tokens: int
    stretches: list[Stretch]
    label: str | None = omitted_at(None)  # `prompt`, or that of a side which follows it
    for_graders: dict[str, str] = omitted_at({})  # by name, what the policy does not see
    teacher: "ShownText | None" = omitted_at(None)  # its prompt, where that is not the student's


class Shown(Located):
    """An example as token ids, with a mask of the tokens that are trained on.

    For a reward model the mask marks the one token whose score is the example's.
    """

    token_ids: list[int]
    trained: list[Literal[0, 1]]
    label: str | None = omitted_at(None)
    prompt_tokens: int = omitted_at(0)  # which all sides of a row share
    task: Task | None = omitted_at(None)  # of a prompt whose replies are sampled
    teacher_token_ids: list[int] | None = omitted_at(None)
    advice_at: int | None = omitted_at(None)  # where among those SDPO's advice goes

    @property
    def prompt(self) -> list[int]:
        return self.token_ids[: self.prompt_tokens]

    def decoded(self, tokenizer: Any, part: slice, label: str | None) -> ShownText:
        ids, trained = self.token_ids[part], self.trained[part]
        runs = groupby(zip(ids, trained, strict=True), itemgetter(1))
        return ShownText(
            place=str(self.place),
            tokens=len(ids),
            trained_tokens=sum(trained),
            stretches=[
                Stretch(tokenizer.decode([token for token, _ in run]), bool(is_trained))
                for is_trained, run in runs
            ],
            label=label,
            for_graders=_for_graders(self.task) if self.task else {},
            teacher=self._teachers(tokenizer),
        )

    def _teachers(self, tokenizer: Any) -> ShownText | None:
        """Decodes the teacher's prompt, and marks the stretch that the student's lacks."""
        if not (ids := self.teacher_token_ids):
            return None
        if (at := self.advice_at) is not None:
            texts = [tokenizer.decode(ids[:at]), _ADVICE, tokenizer.decode(ids[at:])]
        else:
            own, students = tokenizer.decode(ids), tokenizer.decode(self.token_ids)
            start = len(commonprefix([own, students]))  # noqa: RUF071
            end = len(own) - len(commonprefix([own[::-1], students[start:][::-1]]))  # noqa: RUF071
            texts = [own[:start], own[start:end], own[end:]]
        stretches = [*map(Stretch, texts, (False, True, False))]
        return ShownText(
            place=str(self.place), tokens=len(ids), trained_tokens=0, stretches=stretches
        )


def _for_graders(task: Task) -> dict[str, str]:
    """Returns the expected answer and each column as JSON, with the middle of a long one cut."""
    values = {"expected": task.expected} | {f"column {n}": one for n, one in task.columns.items()}
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
    return {
        name: f"{text[:_ENDS]} ... {text[-_ENDS:]}" if len(text) > 3 * _ENDS else text
        for name, text in texts.items()
    }


class Report(Summary):
    held_out: Summary | None
    overlap: int
    method: MethodName = omitted_at("sft")
    template_kwargs: dict[str, Any]
    bad_rows: int
    problems: list[BadRow]
    faults: list[CommonFault]
    shown: list[Shown]
    error: Failure | None
    sources: tuple[SourceCounts, ...] = omitted_at(())

    def decoded(self, tokenizer: Any) -> list[ShownText]:
        """Decodes the examples. Of preference data it gives a prompt once, and then each side."""
        texts = []
        for (_, prompt), examples in groupby(self.shown, lambda one: (one.place, one.prompt)):
            sides = list(examples)
            if prompt:
                texts.append(sides[0].decoded(tokenizer, slice(len(prompt)), "prompt"))
            texts += [one.decoded(tokenizer, slice(len(prompt), None), one.label) for one in sides]
        return texts


class DataCheck(Document):
    """A report made by the service, with its examples decoded for a client without a tokenizer."""

    report: Report
    examples: list[ShownText]
    notes: list[str]
