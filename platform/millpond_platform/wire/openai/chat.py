"""Chat completions and models, in OpenAI's shape."""

import secrets
import time
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, field_validator, model_validator

from millpond_platform.common.documents import (
    UNLESS_USED,
    Id,
    Integer,
    Number,
    Positive,
    between,
    broken_rule,
)
from millpond_platform.wire.openai.common import Parameters

MAX_CHOICES, MAX_TOP_LOGPROBS = 16, 20

FinishReason = Literal["stop", "length", "tool_calls"]
_Stops = Annotated[
    list[Annotated[str, between(1, 200)]],
    Field(max_length=4),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
_UnlessNone = Field(exclude_if=lambda value: value is None)


class StreamOptions(Parameters):
    ignored = ("include_obfuscation",)

    include_usage: StrictBool = False


class ChatRequest(Parameters):
    ignored = (
        *("user", "metadata", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "logit_bias": ({},),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        **dict.fromkeys(["frequency_penalty", "presence_penalty"], (0,)),
        "store": (False,),
        **dict.fromkeys(["audio", "functions", "function_call", "moderation", "prediction"], ()),
        **dict.fromkeys(["reasoning_effort", "verbosity", "web_search_options"], ()),
    }

    model: Annotated[Id, Field(description="A name from /v1/models, or a job's id.")]
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: StrictBool = True
    chat_template_kwargs: Annotated[dict[str, Any], UNLESS_USED] = Field(default_factory=dict)
    temperature: Annotated[Number, Field(ge=0, le=2)] = 1
    top_p: Annotated[Number, Field(ge=0, le=1)] = 1
    seed: Annotated[int, Field(strict=True)] | None = None
    stop: _Stops = Field(default_factory=list)
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Annotated[int, Field(strict=True, ge=1, le=MAX_CHOICES)] = 1
    logprobs: StrictBool = False
    top_logprobs: Annotated[int, Field(strict=True, ge=0, le=MAX_TOP_LOGPROBS)] = 0
    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _forces_no_call(cls, choice: Any) -> Any:
        if choice == "required" or isinstance(choice, dict):
            rule = "cannot force a call in Millpond. Give auto or none"
            raise broken_rule("", rule, "unsupported_parameter")
        return choice

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise broken_rule("max_tokens", "differs from max_completion_tokens. Give only one")
        return self

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise broken_rule("top_logprobs", "needs logprobs. Set that to true")
        return self

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []


class Function(BaseModel):
    name: str
    arguments: str  # JSON


class ToolCall(BaseModel):
    index: Annotated[int | None, _UnlessNone] = None  # in a stream only
    id: str
    type: Literal["function"] = "function"
    function: Function


class Delta(BaseModel):
    role: Annotated[Literal["assistant"] | None, _UnlessNone] = None
    content: Annotated[str | None, _UnlessNone] = None
    reasoning_content: Annotated[str | None, _UnlessNone] = None
    tool_calls: Annotated[list[ToolCall], UNLESS_USED] = Field(default_factory=list)


class TokenUsage(BaseModel):
    prompt_tokens: Integer
    completion_tokens: Integer
    total_tokens: Integer

    @classmethod
    def of(cls, prompt: int, completion: int) -> Self:
        total = prompt + completion
        return cls(prompt_tokens=prompt, completion_tokens=completion, total_tokens=total)


class LikelyToken(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(LikelyToken):
    top_logprobs: list[LikelyToken]


class Logprobs(BaseModel):
    content: list[ChosenToken]
    refusal: None = None


class Piece(BaseModel):
    """A part of a streamed reply. Its last has the finish reason, and the last of all the usage."""

    index: int = 0
    delta: Delta
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None
    usage: Annotated[TokenUsage | None, _UnlessNone] = None

    @property
    def is_empty(self) -> bool:
        return not (self.finish_reason or self.logprobs or self.delta.model_dump())


class Reply(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: None = None
    reasoning_content: Annotated[str, UNLESS_USED] = ""
    tool_calls: Annotated[list[ToolCall], UNLESS_USED] = Field(default_factory=list)


class ReplyChoice(BaseModel):
    index: int = 0
    message: Reply
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None

    @classmethod
    def of(cls, pieces: list[Piece]) -> Self:
        deltas, last = [piece.delta for piece in pieces], pieces[-1]
        calls = [one.model_copy(update={"index": None}) for d in deltas for one in d.tool_calls]
        text = "".join(delta.content or "" for delta in deltas)
        message = Reply(
            content=None if calls and not text else text,
            reasoning_content="".join(delta.reasoning_content or "" for delta in deltas),
            tool_calls=calls,
        )
        tokens = [token for one in pieces if one.logprobs for token in one.logprobs.content]
        return cls(
            index=last.index,
            message=message,
            logprobs=Logprobs(content=tokens) if last.logprobs else None,
            finish_reason=last.finish_reason,
        )


class _Answer(BaseModel):
    id: str = Field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: TokenUsage | None = None


class Chunk(_Answer):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[Piece]


class Completion(_Answer):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ReplyChoice]

    @classmethod
    def of(cls, model: str, pieces: Iterable[Piece]) -> Self:
        everything = list(pieces)
        choices = [
            ReplyChoice.of([piece for piece in everything if piece.index == index])
            for index in sorted({piece.index for piece in everything})
        ]
        return cls(model=model, choices=choices, usage=everything[-1].usage)


class DeletedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    deleted: bool = True


class TunedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
