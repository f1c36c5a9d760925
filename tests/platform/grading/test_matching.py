import pytest

from millpond_platform.chat.template import ChatTemplate
from millpond_platform.common.errors import RecipeError
from millpond_platform.grading.matching import answers, judge
from support.rows import assistant, tool_call, user
from support.runs import prepare
from support.tokenizers import FAMILIES, build_tokenizer, template_file


@pytest.mark.parametrize(
    ("expected", "generated", "passed"),
    [
        ("Oslo", " Oslo\n", {"exact": True}),
        ("Oslo", "oslo", {"exact": False}),
        ("42", "42", {"exact": True}),
        ("<think>\nNorway\n</think>\n\nOslo", "Hm.</think>Oslo", {"exact": True}),
        ("[THINK]Norway[/THINK]Oslo", "Hm.\n<channel|>Oslo", {"exact": True}),
        (
            "<|channel|>final<|message|>[1]",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>[1]",
            {"exact": True, "json": True},
        ),
        ('{"a": 1}', '{"b":[]}', {"exact": False, "json": True}),
        ('{"a": 1}', '{"a": 1} and so on', {"exact": False, "json": False}),
        ('{"a": 1}', '```json\n{"a": 1}\n```', {"exact": False, "json": False}),
        ('{"a": 1}', '{"a": NaN}', {"exact": False, "json": False}),
        ('{"a": 1}', '{"a": 1e999, "b": [', {"exact": False, "json": False}),
        ("[1]", "[" * 3_000, {"exact": False, "json": False}),
        ('{"name": "Ann"}', '{"name": "Ann"}', {"exact": True, "json": True}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_expected_reply_decides_which_metrics_apply(expected, generated, passed):
    assert judge(expected, generated) == passed


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2_5", "qwen3", "qwen3_5_nothink", "llama3_1", "mistral_medium_3_5", "gemma4"),
        *("gptoss", "glm4_7", "deepseekv3_v6"),
    ],
)
def test_the_right_call_has_the_same_name_and_arguments_in_any_templates_syntax(family):
    variables = build_tokenizer(family).special_tokens_map
    template = ChatTemplate(template_file(family).read_text(), variables, None)

    def written(name, id="abc123xyz", **arguments):
        reply = assistant("", tool_calls=[tool_call(name, arguments, id)])
        text = template.exchange([user("When?"), reply], None).reply.rpartition("</think>")[2]
        return text.partition(FAMILIES[family].end_of_turn)[0].removesuffix(
            FAMILIES[family].stops[-1]
        )

    def is_right(reply):
        return judge(written("tide", port="Brest", days=1), reply)["toolCall"]

    assert is_right(written("tide", "zyx321cba", days=1, port="Brest"))
    assert not is_right(written("wind", port="Brest", days=1))
    assert not is_right(written("tide", port="Oslo", days=1))
    assert not is_right(written("tide", port="Brest", days=True))
    assert not is_right(written("tide", port="Brest"))
    assert not is_right(written("tide", port="Brest", days=1) * 2)
    assert not is_right("High tide at Brest is at noon.")


def test_parallel_calls_may_come_in_any_order():
    one, other = (
        f'<tool_call>{{"name": "f", "arguments": {{"x": {x}}}}}</tool_call>' for x in "12"
    )
    assert judge(one + other, f"Sure. {other}{one.replace('1', '1.0')}")["toolCall"]
    assert not judge(one + other, one + one)["toolCall"]


def test_calls_in_an_unknown_form_are_compared_as_text():
    call = '<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|>'
    assert judge(call, f"One moment. {call}") == {
        "exact": False,
        "toolCall": True,
        "toolUsed": True,
    }
    assert not judge(call, call.replace("Brest", "Oslo"))["toolCall"]


def tagged(name, port):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"port": "{port}"}}}}</tool_call>'


@pytest.mark.parametrize(
    ("generated", "parts"),
    [
        ("High tide is at noon.", ""),
        (tagged("tide", "Brest")[:30], "toolUsed"),
        (tagged("wind", "Oslo"), "toolUsed"),
        (tagged("tide", "Oslo"), "toolUsed toolName"),
        (tagged("wind", "Brest"), "toolUsed toolArguments"),
        (tagged("tide", "Brest") * 2, "toolUsed"),
        (f"Sure. {tagged('tide', 'Brest')}", "toolCall toolUsed toolName toolArguments"),
    ],
)
def test_a_call_earns_each_part_that_it_has_right(generated, parts):
    passed = judge(tagged("tide", "Brest"), generated, has_tools=True)
    assert passed.keys() == {"exact", "toolCall", "toolUsed", "toolName", "toolArguments"}
    assert [metric for metric in passed if passed[metric]] == parts.split()


def test_a_model_that_always_calls_is_found_out():
    assert not judge("Hello.", tagged("tide", "Brest"), has_tools=True)["toolAvoided"]
    assert judge("Hello.", '{"name": "Ann"}', has_tools=True)["toolAvoided"]


def test_the_answer_is_the_last_match():
    replies = ["#### 1, no: #### 18 ", "is 7", "none", "<think>#### 3</think>"]
    assert answers(r"#### (\d+)|is (\d+)", replies) == ["18", "7", None, None]
    assert answers(r"\d+", replies[:1]) == ["18"]
    uuid = r"(\w{8}-\w{4}-\w{4}-\w{4}-\w{12})|(\d{4})-\d{2}-\d{2}"
    assert answers(uuid, ["on 2031-04-05"]) == ["2031"]


def test_a_pattern_that_backtracks_for_ever_is_stopped():
    with pytest.raises(TimeoutError):
        answers(r"(a|aa)+$", ["a" * 200 + "b"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"answer_regex": "(", "samples": 1}, "not a regular expression"),
        ({"answer_regex": "(0{1000}){1000}", "samples": 1}, "repeats too much"),
        ({"answer_regex": "(?x)0{1 000#\n000}", "samples": 1}, "repeats too much"),
        ({"answer_regex": "0"}, "Ask for some with --samples"),
        ({"answer_regex": "####", "samples": 1}, "finds nothing in the expected replies"),
        ({"early_stopping": 2}, "needs 3 validations before the last step, and this run's 5 steps"),
        ({"early_stopping_delta": 0.1}, "needs --early-stopping"),
        ({"publish": "best", "epochs": 1}, "--eval-every below its number of steps, 2"),
        (
            {"publish": "best", "recipe": {"dataset": {"validationSplit": "frozen_eval"}}},
            "frozen_eval rows do not count",
        ),
    ],
)
def test_scoring_that_could_give_nothing_is_refused(flags, message, tiny_model, sums, tmp_path):
    with pytest.raises(RecipeError, match=message):
        prepare(tiny_model, sums, scratch=tmp_path / "run", **flags)
