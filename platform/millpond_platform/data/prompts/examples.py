"""Turns prompts into the tokens that inference gives them. A prompt is never cut."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from millpond_platform.chat.tokenizer import ChatTokenizer
from millpond_platform.chat.variables import VariableUsage
from millpond_platform.common.errors import BadRowError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.data.examples import ExampleMaker
from millpond_platform.data.prompts.lessons import Draft, LessonMaker
from millpond_platform.data.prompts.prompt import Prompt
from millpond_platform.packing.forest import Example
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.spec.recipe import Recipe


class TokenisedPrompt(NamedTuple):
    examples: list[Example]
    task: bytes
    lesson: bytes | None = None
    trimmed: bool = False


class _Rendered(NamedTuple):
    text: str
    draft: Draft | None

    @property
    def texts(self) -> list[str]:
        return [self.text, *(self.draft.texts if self.draft else ())]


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
        self._limits, self._has_template = limits, bool(tokenizer.source)
        self._chats = ExampleMaker(tokenizer, limit=limits.length, completion_only=True)
        self._lessons = None
        if METHODS[method].teaches_itself:
            self._lessons = LessonMaker(
                self._chats, method, limits.length, limits.reply, is_plain=not tokenizer.source
            )

    def usage(self) -> VariableUsage:
        return self._chats.usage()

    def tokenise(
        self, batches: Iterable[Sequence[Prompt]]
    ) -> Iterator[TokenisedPrompt | BadRowError]:
        encoder = self._chats.encoder
        for prompts in batches:
            rendered = list(map(self._rendered_or_fault, prompts))
            good = (one for one in rendered if isinstance(one, _Rendered))
            encoder.use(encoder.prepare(text for one in good for text in one.texts))
            for prompt, one in zip(prompts, rendered, strict=True):
                try:
                    yield self._tokenised(prompt, *one) if isinstance(one, _Rendered) else one
                except BadRowError as fault:
                    yield fault

    def _rendered_or_fault(self, prompt: Prompt) -> _Rendered | BadRowError:
        try:
            text = self._text(prompt)
            return _Rendered(text, self._lessons.draft(prompt, text) if self._lessons else None)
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

    def _tokenised(self, prompt: Prompt, text: str, draft: Draft | None) -> TokenisedPrompt:
        ids = self._chats.encoder.encode(text)
        if not self._has_template:
            ids = self._chats.with_bos(ids)
        self._limits.require_room(len(ids))
        example = Example(np.array(ids, np.int32), np.zeros(len(ids), np.bool_))
        lesson = self._lessons.lesson(draft).to_bytes() if self._lessons and draft else None
        return TokenisedPrompt([example], prompt.task, lesson)
