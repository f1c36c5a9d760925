"""Chat through the real `openai` package, the real routes and the real engine, without Ray."""

import asyncio
import io
import json
import re
import socket
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from peft import PeftModel
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from millpond_platform.runs.tensor_files import streamed
from millpond_platform.store.keys import Caller
from millpond_platform.system.sandbox import Sandbox
from millpond_platform.system.settings import ServiceSettings
from millpond_serve.chat.queue import ChatQueue
from support.adapters import save_random_adapter, save_random_model, stock_reply, whole_reply
from support.chatting import script
from support.cluster import let_tasks_run, wait_until
from support.hub import point_at, running_hub
from support.models import save_model
from support.rows import TOOLS, user, write_jsonl
from support.service import refusal, running_pond
from support.tokenizers import build_tokenizer, template_file

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls fine-tuning
CHAT, HELLO = "/v1/chat/completions", [user("Hello")]
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
HANGS = f"{{% if messages[0].content == 'Hang' %}}{LOOP}{{% endif %}}"


@pytest.fixture(scope="module")
def pond(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    models = {"tiny": tiny_model, "my/qwen": save_model(folder / "qwen", "qwen3", "qwen3")}
    settings = ServiceSettings(home=folder / "home", local_models=models)
    with running_pond(settings) as pond, pytest.MonkeyPatch.context() as patch:
        patch.setattr("millpond_serve.chat.engine.native_dtype", lambda _: torch.float32)
        yield pond


def finish(pond, job, seed, base=None):
    pond.tick()
    attempt = pond.attempt(job)
    attempt.succeed()
    plan, folder = attempt.run.plan, Path(str(attempt.folder), "adapter")
    plan = plan.with_base_named(str(base)) if base else plan
    save_random_adapter(folder, plan, attempt.folder.template(plan), seed)
    pond.tick()
    return SimpleNamespace(id=job.id, plan=plan, folder=folder, attempt=attempt)


@pytest.fixture(scope="module")
def jobs(pond, sums):
    """Two adapters on one base, and one on another, with a template of the team's own."""
    own = {"model": "my/qwen", "chat_template": HANGS + template_file("qwen3").read_text()}
    return [
        finish(pond, pond.ann.client.submit(sums, max_usd=1, **options), seed)
        for seed, options in enumerate([{"model": "tiny"}, {"model": "tiny"}, own])
    ]


@pytest.fixture
def ask(pond, jobs):
    def create(model=jobs[0].id, messages=HELLO, **more):
        return pond.ann.openai.chat.completions.create(model=model, messages=messages, **more)

    return create


def text_of(completion):
    return completion.choices[0].message.content


def test_replies_at_once_are_each_their_own_adapters(jobs, ask):
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda job: ask(job.id, temperature=0, max_tokens=12), jobs))
    for job, template, answer in zip(jobs, ["smollm2", "smollm2", "qwen3"], answers, strict=True):
        tokenizer, variables = build_tokenizer(template), job.plan.template_kwargs
        prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, **variables)
        reply = stock_reply(job.folder, job.plan, prompt["input_ids"], 12)
        ChatCompletion.model_validate(answer.to_dict())
        assert text_of(answer) == tokenizer.decode(reply).rstrip("\ufffd")
        assert answer.choices[0].finish_reason == "length"
        assert answer.usage.total_tokens == len(prompt["input_ids"]) + 12
    assert len(set(map(text_of, answers))) == 3


def test_a_base_is_shared_and_goes_when_another_is_needed(pond, jobs, ask):
    def base_for(job):
        ask(job.id, max_tokens=1)
        return weakref.ref(pond.chat_engine._base[1].loaded.base)

    other, first, second = map(base_for, reversed(jobs))
    assert other() is None
    assert first() is second() is not None


def test_a_fully_tuned_job_takes_the_bases_place_and_a_reward_model_cannot_chat(
    pond, jobs, ask, sums, tmp_path
):
    def succeeded(data, **options):
        job = pond.ann.client.submit(data, model="tiny", max_usd=1, **options)
        pond.tick()
        (attempt := pond.attempt(job)).succeed()
        return job.id, attempt

    whole, attempt = succeeded(sums, full=True)
    plan, folder = attempt.run.plan, Path(str(attempt.folder), "model")
    save_random_model(folder, plan, initializer_range=0.3)
    pond.tick()
    pairs = [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(12)]
    scorer, _ = succeeded(write_jsonl(tmp_path / "pairs.jsonl", pairs), method="reward_model")
    pond.tick()

    of_the_adapter = text_of(ask(temperature=0, max_tokens=6))
    base = weakref.ref(pond.chat_engine._base[1])
    assert text_of(ask(whole, temperature=0, max_tokens=6)) == whole_reply(folder, HELLO, 6)
    assert base() is None
    assert text_of(ask(temperature=0, max_tokens=6)) == of_the_adapter
    listed = [model.id.rpartition(":")[2] for model in pond.ann.openai.models.list()]
    assert (whole in listed, scorer in listed) == (True, False)
    with pytest.raises(openai.NotFoundError, match=r"scores replies.*README"):
        ask(scorer)
    with pytest.raises(openai.NotFoundError, match="Leave the step out"):
        ask(f"{whole}:ckpt-step-{plan.schedule.steps}")


def test_a_stream_says_the_same_and_a_seed_repeats(ask):
    settings = {"max_completion_tokens": 30, "top_p": 0.9, "n": 1, "user": "ann", "stop": None}
    whole = ask(seed=4, **settings)
    assert text_of(whole) != text_of(ask(seed=2, **settings))
    *chunks, last = ask(seed=4, stream=True, stream_options={"include_usage": True}, **settings)
    deltas = [ChatCompletionChunk.model_validate(one.to_dict()).choices[0].delta for one in chunks]
    assert "".join(delta.content or "" for delta in deltas) == text_of(whole)
    assert (deltas[0].role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage, last.model) == ([], whole.usage, whole.model)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}

    stop = text_of(whole)[10:13]
    cut = ask(seed=4, **settings | {"stop": stop})
    assert text_of(cut) == text_of(whole).partition(stop)[0]
    assert cut.choices[0].finish_reason == "stop"
    assert cut.usage.completion_tokens < 30


def test_several_choices_with_their_log_probabilities_whole_and_streamed(pond, jobs, ask):
    asked = {"model": jobs[0].id, "messages": HELLO, "max_tokens": 5, "seed": 3, "n": 3}
    asked |= {"temperature": 0.5, "logprobs": True, "top_logprobs": 4}
    whole = ChatCompletion.model_validate(ask(**asked).to_dict())
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.completion_tokens == 15

    events = ask(**asked, stream=True, stream_options={"include_usage": True})
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(event)
    streamed = state.current_completion_snapshot
    assert streamed.usage == whole.usage
    for one, other in zip(streamed.choices, whole.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, "length")
        assert one.logprobs.to_dict()["content"] == other.logprobs.to_dict()["content"]

    tokenizer = build_tokenizer()
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    base = AutoModelForCausalLM.from_pretrained(jobs[0].plan.base_model.id)
    logits = PeftModel.from_pretrained(base, jobs[0].folder)(torch.tensor([ids])).logits
    wanted = logits[0, -1].detach().log_softmax(0)  # before the temperature
    for choice in whole.choices:
        first, *_ = tokens = choice.logprobs.content
        text = b"".join(bytes(one.bytes) for one in tokens).decode(errors="replace")
        shown = re.sub(r"<\|\w+\|>", "", text).rstrip("\ufffd")  # without control tokens
        assert (len(tokens), shown) == (5, choice.message.content)
        found = [one.logprob for one in first.top_logprobs]
        assert found == pytest.approx(wanted.topk(4).values.tolist(), abs=1e-4)
        same = [n for n in range(len(wanted)) if abs(wanted[n] - first.logprob) < 1e-4]
        assert bytes(first.bytes).decode(errors="replace") in map(tokenizer.decode, same)
    assert ask(max_tokens=1).choices[0].logprobs is None


def test_a_registered_model_answers_by_name_on_its_adapters_base(pond, tiny_model, ask):
    of_the_adapter, base = text_of(ask(temperature=0, max_tokens=6)), pond.chat_engine._base
    answer = ask("tiny", temperature=0, max_tokens=6)
    assert text_of(answer) == whole_reply(tiny_model, HELLO, 6) != of_the_adapter
    assert (answer.model, pond.chat_engine._base) == ("tiny", base)
    assert pond.ann.openai.models.retrieve("my/qwen").owned_by == "system"


def test_a_model_on_the_hub_answers_only_a_team_that_has_tuned_it(
    pond, tiny_model, sums, ask, monkeypatch, tmp_path
):
    name, cy = "maker/tuned-base", pond.member("green", "gil")
    # A forked sandbox would not know of this hub.
    monkeypatch.setattr(pond.service.sandbox, "run", lambda work: work(tmp_path))
    with running_hub("token") as hub:
        point_at(monkeypatch, hub.url, "token", tmp_path / "cache")
        hub.add(name, tiny_model)
        with pytest.raises(openai.NotFoundError, match="has no model"):
            ask(name)
        assert not hub.sent
        finish(pond, pond.ann.client.submit(sums, model=name, max_usd=1), 9, tiny_model)
        assert text_of(ask(name, temperature=0, max_tokens=6)) == whole_reply(tiny_model, HELLO, 6)
        assert name in [one.id for one in pond.ann.openai.models.list()]
        response = cy.http.post(CHAT, json={"model": name, "messages": HELLO})
        assert refusal(response) == (404, "model_not_found", "model")


def test_a_tool_call_whole_and_streamed(pond, jobs, ask, monkeypatch):
    said = 'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
    ids = build_tokenizer("qwen3")(f"{said}<|im_end|>never")["input_ids"]
    script(monkeypatch, lambda _: iter(ids))
    asked = {"model": jobs[2].id, "messages": HELLO, "tools": TOOLS}
    with pond.ann.openai.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (streamed.choices, ask(**asked).choices):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
        assert (call.function.name, call.function.arguments) == ("tide", '{"port": "Brest"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "At six"}
    assert ask(**asked | {"messages": [*HELLO, choice.message, result]}).usage.prompt_tokens > 100


def test_models_are_the_teams_own(pond, jobs):
    models, cy = pond.ann.openai.models, pond.member("blue", "cy")
    listed = {model.id.rpartition(":")[2]: model for model in models.list()}
    model = listed[jobs[2].id]
    assert (model.id, model.owned_by) == (f"ft:my/qwen:red::{jobs[2].id}", "red")
    assert models.retrieve(model.id) == models.retrieve(jobs[2].id) == model
    assert [one.id for one in cy.openai.models.list()] == ["tiny", "my/qwen"]
    header = {"serve_multiplexed_model_id": f"red/{jobs[2].id}/"}
    for member, name in [
        *((cy, name) for name in (model.id, jobs[2].id, f"{model.id}:ckpt-step-5")),
        *((pond.ann, name) for name in ("gpt2", f"ft:tiny:red::{jobs[2].id}", "../x")),
    ]:
        response = member.http.post(CHAT, json={"model": name, "messages": HELLO}, headers=header)
        assert refusal(response) == (404, "model_not_found", "model")
        assert "has no model" in response.text


def test_a_checkpoint_answers_until_retention_deletes_it(pond, sums, ask):
    job = pond.ann.client.submit(sums, model="tiny", max_usd=1, retention_days=1)
    with pytest.raises(openai.NotFoundError, match="is queued, and has published no adapter"):
        ask(job.id)
    job = finish(pond, job, 7)
    weights = load_file(job.folder / "adapter_model.safetensors")
    state = streamed({f"weight/{name}": one for name, one in weights.items()})
    job.attempt.folder.checkpoints(job.plan).save(5, 1, job.attempt.run.execution, state)
    [checkpoint] = pond.ann.openai.fine_tuning.jobs.checkpoints.list(job.id)
    names = job.id, checkpoint.fine_tuned_model_checkpoint
    assert len({text_of(ask(name, temperature=0, max_tokens=8)) for name in names}) == 1
    with pytest.raises(openai.NotFoundError, match="keeps no checkpoint of step 2"):
        ask(f"{job.id}:ckpt-step-2")

    pond.tick(2 * 24 * 3600)
    assert job.id not in pond.ann.http.get("/v1/models").text
    for name in names:  # though both are still in memory
        with pytest.raises(openai.NotFoundError, match="as its retentionDays asked"):
            ask(name)


def test_a_damaged_adapter_is_named_without_the_servers_paths(pond, sums, ask):
    job = finish(pond, pond.ann.client.submit(sums, model="tiny", max_usd=1), 8)
    (job.folder / "adapter_model.safetensors").write_text("half")
    with pytest.raises(openai.BadRequestError, match="safetensors is missing or") as raised:
        ask(job.id, stream=True)
    assert str(pond.service.settings.home) not in str(raised.value)
    (job.folder / "adapter_model.safetensors").unlink()
    with pytest.raises(openai.NotFoundError, match="no longer stored"):
        ask(job.id)


def test_what_cannot_be_done_is_refused(pond, jobs):
    unsupported = {"presence_penalty": 1, "tool_choice": "required"}
    unsupported |= {"response_format": {"type": "json_object"}, "functions": [], "store": True}
    invalid = {"temperature": 3, "top_k": 1, "messages": [], "stop": list("abcde"), "seed": "1"}
    invalid |= {"n": 17, "logprobs": 1, "top_logprobs": 2}
    for more, code, field in [
        *(({name: value}, "unsupported_parameter", name) for name, value in unsupported.items()),
        *(({name: value}, "invalid_request", name) for name, value in invalid.items()),
        ({"n": 0}, "invalid_request", "n"),
        ({"logprobs": True, "top_logprobs": 21}, "invalid_request", "top_logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "invalid_request", "max_tokens"),
        ({"max_completion_tokens": 4_097}, "limit_exceeded", "max_completion_tokens"),
        ({"messages": [user("x" * 3_000)], "stream": True}, "context_length_exceeded", "messages"),
        ({"tools": TOOLS}, "invalid_request", "tools"),
    ]:
        response = pond.ann.http.post(CHAT, json={"model": jobs[0].id, "messages": HELLO} | more)
        assert refusal(response) == (400, code, field)


def test_a_template_that_hangs_is_ended(pond, jobs, ask, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pond.chat_engine, "_sandbox", Sandbox(0.3, 8 << 30))
        with pytest.raises(openai.BadRequestError, match="chat template ran past its limit"):
            ask(jobs[2].id, [user("Hang")])
    assert ask(jobs[2].id, max_tokens=1).usage.completion_tokens == 1


@pytest.fixture
def stalled(monkeypatch):
    """A model that stalls at its second token until it is let go."""
    state = SimpleNamespace(made=0, let_go=threading.Event(), ended=threading.Event())

    def tokens(_):
        try:
            while True:
                state.made += 1
                assert state.made == 1 or state.let_go.wait(60)
                yield 70
        finally:
            state.ended.set()

    script(monkeypatch, tokens)
    yield state
    state.let_go.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_reply_and_frees_its_place(
    stream, pond, jobs, ask, stalled, monkeypatch
):
    monkeypatch.setattr(pond.service.settings, "chat_queue", 1)
    body = json.dumps({"model": jobs[0].id, "messages": HELLO, "stream": stream})
    head = f"Host: x\r\nAuthorization: Bearer {pond.ann.key}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(pond.url.rpartition(":")[2]))) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: stalled.made == 2)
        with pytest.raises(openai.RateLimitError, match="1 chat request open"):
            ask()
    wait_until(lambda: not pond.api.state.chat_queue.requests["red"])
    stalled.let_go.set()
    assert stalled.ended.wait(60)
    assert stalled.made == 2


def test_a_team_with_a_full_queue_keeps_no_other_waiting(pond):
    async def order():
        started, go_on = [], asyncio.Semaphore(0)

        async def replies(key, _):
            started.append(key)
            await go_on.acquire()
            yield "a piece"

        async def ask(team):
            found = SimpleNamespace(key=team)
            request = SimpleNamespace(most_tokens=None)
            return [one async for one in lane.pieces(Caller(team, "ann"), found, request)]

        lane = ChatQueue(pond.service, replies)
        asking = [asyncio.create_task(ask(team)) for team in ["red"] * 16 + ["blue", "green"] * 2]
        await let_tasks_run()
        assert started == ["red", "red", "red", "blue"]
        for _ in asking:
            go_on.release()
            await let_tasks_run()
        await asyncio.gather(*asking)
        return started

    assert asyncio.run(order())[4:7] == ["green", "red", "blue"]


def test_a_reply_has_a_deadline(pond, ask, stalled, monkeypatch):
    monkeypatch.setattr(pond.service.settings, "chat_seconds", 0.2)
    with pytest.raises(openai.InternalServerError, match="MILLPOND_CHAT_SECONDS") as raised:
        ask()
    assert raised.value.response.headers["x-should-retry"] == "false"


def test_the_command_and_a_fault_in_the_middle_of_a_stream(pond, jobs, ask, millpond, monkeypatch):
    def command(job_id, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        return millpond("chat", job_id, "--max-tokens", 5, *flags)

    monkeypatch.setenv("MILLPOND_URL", pond.url)
    monkeypatch.setenv("MILLPOND_API_KEY", pond.ann.key)
    printed, expected = (
        json.loads(command(jobs[0].id, "--json")[1]),
        ask(temperature=0, max_tokens=5),
    )
    assert printed["choices"] == expected.to_dict()["choices"]
    assert printed["usage"] == expected.usage.to_dict()
    assert json.loads(command("tiny", "--json")[1])["model"] == "tiny"
    assert command(f"job-{'0' * 16}")[0] == 2

    def failing(_):
        yield 70
        raise RuntimeError("a secret")

    script(monkeypatch, failing)
    with pytest.raises(openai.APIError, match="through no fault of yours"):
        list(ask(stream=True))
    status, _, err = command(jobs[0].id)
    assert (status, "through no fault of yours" in err) == (1, True)


def test_a_model_that_is_deleted_while_it_is_loaded_answers_no_more(pond, sums, ask, monkeypatch):
    loaded, waiting = (
        finish(pond, pond.ann.client.submit(sums, model="tiny", max_usd=1), seed) for seed in (7, 8)
    )
    stream = ask(loaded.id, max_tokens=4, stream=True)
    pond.ann.openai.models.delete(loaded.id)
    assert list(stream)[-1].choices[0].finish_reason

    def overtaken(key):
        pond.ann.client.delete_job(waiting.id)
        return read(key)

    read = pond.chat_engine._read
    monkeypatch.setattr(pond.chat_engine, "_read", overtaken)
    for job in (loaded, waiting):
        with pytest.raises(openai.NotFoundError):
            ask(job.id, max_tokens=1)
    monkeypatch.undo()
    assert ask(max_tokens=1).choices
