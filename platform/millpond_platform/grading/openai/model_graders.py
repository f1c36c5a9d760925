"""score_model and label_model. By OpenAI's contract, a verdict that cannot be read scores 0."""

import json

from millpond_platform.grading.grades import Grade
from millpond_platform.grading.judging import Judge, number_in, reasons_in, verdict_in
from millpond_platform.grading.openai.definitions import LabelModel, ScoreModel
from millpond_platform.grading.openai.faults import Fault
from millpond_platform.grading.replies import answer_in


def ask(grader: ScoreModel | LabelModel, judge: Judge, contents: list[str]) -> Grade:
    """Grades one reply. `contents` are the grader's messages, with their templates filled."""
    messages = [
        {"role": "system" if message.role == "developer" else message.role, "content": content}
        for message, content in zip(grader.input, contents, strict=True)
    ]
    # In words, since not every server has structured outputs.
    ending = f'End your reply with the JSON object {{"result": R}}, where R is {_wanted(grader)}.'
    if messages[-1]["role"] == "user":
        messages[-1]["content"] += f"\n\n{ending}"
    else:
        messages.append({"role": "user", "content": ending})
    try:
        said = judge(grader.model, messages, grader.sampling_params.model_dump(exclude_none=True))
    except Exception as error:
        return Grade(None, error=Fault.model_grader_server_error.because(error))
    if not said.strip():
        advice = "it refused, or max_completions_tokens is too low."
        return Grade(0.0, error=Fault.model_grader_refusal_error.because(advice))
    grade = _scored(grader, said) if isinstance(grader, ScoreModel) else _labelled(grader, said)
    if not grade:
        return Grade(0.0, error=Fault.model_grader_parse_error.because(repr(said[-200:])))
    return grade._replace(feedback=reasons_in(said))


def _wanted(grader: ScoreModel | LabelModel) -> str:
    if isinstance(grader, ScoreModel):
        return f"your score, a number from {grader.range[0]:g} to {grader.range[1]:g}"
    return f"one of the labels {json.dumps(grader.labels, ensure_ascii=False)}"


def _scored(grader: ScoreModel, said: str) -> Grade | None:
    lowest, highest = grader.range
    number = number_in(said)
    return None if number is None else Grade(float(min(max(number, lowest), highest)))


def _labelled(grader: LabelModel, said: str) -> Grade | None:
    verdict = verdict_in(said, "result", "label")
    last_line = answer_in(said).strip().rpartition("\n")[2]
    given = str(verdict.get("result", verdict.get("label", last_line)))
    labels = [label for label in grader.labels if label == given] or [
        label for label in grader.labels if _plain(label) == _plain(given)
    ]
    if not labels:
        return None
    passed = labels[0] in grader.passing_labels
    return Grade(float(passed), passed=passed)


def _plain(label: str) -> str:
    return label.strip(" *`'\".").casefold()
