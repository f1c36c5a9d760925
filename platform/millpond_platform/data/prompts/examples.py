"""Turns prompts into the tokens that inference gives them. A prompt is never cut."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from millpond_platform.chat.tokenizer import ChatTokenizer
from millpond_platform.chat.variables import VariableUsage
from millpond_platform.common.errors import BadRowError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.common.tasks import Task
from millpond_platform.data.examples import ExampleMaker
from millpond_platform.data.prompts.lessons import lesson_of
from millpond_platform.data.prompts.prompt import Prompt
from millpond_platform.packing.forest import Example
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.spec.recipe import Recipe


class TokenisedPrompt(NamedTuple):
    examples: list[Example]
    task: bytes
    trimmed: bool = False


class PromptLimits(NamedTuple):
    length: int  # of a prompt with its reply
    reply: int
    prompt: int | None

    @classmethod
    def of(cls, recipe: Recipe) -> "PromptLimits":
        length = recipe.dataset.max_sequence_length
        reply = recipe.millpond.method_options.max_new_tokens
        if reply >= length:
            message = (
                "{--max-new-tokens} is {reply:,}, which leaves a prompt no room in the length "
                "limit of {length:,} tokens. Lower it, or raise {--max-length}."
            )
            raise RecipeError(say(message, reply=reply, length=length))
        return cls(length, reply, recipe.dataset.max_prompt_tokens)

    def require_room(self, tokens: int) -> None:
        size = f"has a prompt of {tokens:,} tokens"
        if self.prompt and tokens > self.prompt:
            fault = f"{size}, and dataset.maxPromptTokens is {self.prompt:,}."
            raise BadRowError(None, fault, "Raise that, or shorten the prompt.")
        if tokens + self.reply > self.length:
            fault = f"{size}, which leaves no room for {self.reply:,} more in {self.length:,}."
            fix = say("Raise {--max-length}, lower {--max-new-tokens}, or shorten the prompt.")
            raise BadRowError(None, fault, fix)


class PromptMaker:
    def __init__(self, tokenizer: ChatTokenizer, limits: PromptLimits, method: MethodName) -> None:
        self._method, self._stop = method, tokenizer.stop_ids()[0]
        self._limits, self._has_template = limits, bool(tokenizer.source)
        self._chats = ExampleMaker(tokenizer, limit=limits.length, completion_only=True)

    def usage(self) -> VariableUsage:
        return self._chats.usage()

    def tokenise(
        self, batches: Iterable[Sequence[Prompt]]
    ) -> Iterator[TokenisedPrompt | BadRowError]:
        encoder = self._chats.encoder
        for prompts in batches:
            texts = list(map(self._text_or_fault, prompts))
            encoder.use(encoder.prepare(text for text in texts if isinstance(text, str)))
            for prompt, text in zip(prompts, texts, strict=True):
                try:
                    yield self._tokenised(prompt, text) if isinstance(text, str) else text
                except BadRowError as fault:
                    yield fault

    def _text_or_fault(self, prompt: Prompt) -> str | BadRowError:
        try:
            return self._text(prompt)
        except BadRowError as fault:
            return fault

    def _text(self, prompt: Prompt) -> str:
        if not self._has_template:
            return self._plain_text(prompt)
        template = self._chats.template_for(prompt.chat)
        chat = self._chats.adapted(prompt.chat, template)
        return template.opening(chat.messages, chat.tools).prompt

    def _plain_text(self, prompt: Prompt) -> str:
        """Returns the text that a model without a template continues, as in TRL."""
        first, *others = prompt.chat.messages
        if others or prompt.chat.tools:
            raise BadRowError(
                None,
                "has more than one user turn's text, and the model has no chat template for it.",
                say("Give one with {--chat-template}, or write each prompt as one text."),
            )
        text = str(first["content"])
        self._chats.checked_text(prompt.chat._replace(messages=[], text=text), text)
        return text

    def _tokenised(self, prompt: Prompt, text: str) -> TokenisedPrompt:
        ids = self._chats.encoder.encode(text)
        if not self._has_template:
            ids = self._chats.with_bos(ids)
        self._limits.require_room(len(ids))
        example = Example(np.array(ids, np.int32), np.zeros(len(ids), np.bool_))
        if not METHODS[self._method].teaches_itself:
            return TokenisedPrompt([example], prompt.task)
        encode = self._chats.encoder.encode
        lesson = lesson_of(prompt, self._method, self._text, encode, self._stop)
        task = Task.model_validate_json(prompt.task).model_copy(update={"lesson": lesson})
        return TokenisedPrompt([example], task.model_dump_json().encode())
