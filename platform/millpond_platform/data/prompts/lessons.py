"""Makes the prompt of a model that teaches itself: the student's, with help in the user's turn."""

from typing import NamedTuple

import numpy as np

from millpond_platform.chat.messages import Chat, Message
from millpond_platform.chat.template import Exchange
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.messages import say
from millpond_platform.data.examples import ExampleMaker
from millpond_platform.data.prompts import wording
from millpond_platform.data.prompts.prompt import Prompt
from millpond_platform.packing.lessons import Lesson
from millpond_platform.spec.methods import MethodName

_PLACE = "MillpondHelp"
_NOTHING_TO_SHOW = {
    "opsd": "has no solution to show the teacher. Add a solution column",
    "sdft": "has no reply to show the teacher. End it with one that is neither masked nor "
    "labelled as bad",
}


class Draft(NamedTuple):
    """A lesson as text."""

    pieces: list[str]  # of the teacher's prompt, each of which is encoded by itself
    exchange: Exchange | None = None  # of the student's prompt and the expected reply
    reply: Message | None = None

    @property
    def texts(self) -> list[str]:
        return [*self.pieces, "".join(self.exchange or ())]


class LessonMaker:
    """Nothing is cut: the teacher sees all of its help, or the row is bad."""

    def __init__(
        self, chats: ExampleMaker, method: MethodName, length: int, reply: int, *, is_plain: bool
    ) -> None:
        """`length` is the limit on a prompt with its reply. A plain model has no chat template."""
        self._chats, self._method, self._is_plain = chats, method, is_plain
        self._length, self._reply_room = length, reply
        self._encode, self._advice_limit = chats.encoder.encode, wording.advice_limit(reply)

    def draft(self, prompt: Prompt, students: str) -> Draft:
        before, after = self._around_the_help(prompt.chat, students)
        if self._method == "sdpo":
            self._require_whole(prompt.context or "")
            return Draft([before, after])
        if not (reply := prompt.reply):
            fix = ", name its column with {--completion-column}, or remove the row."
            raise BadRowError(None, say(_NOTHING_TO_SHOW[self._method] + fix))
        exchange = self._exchange(prompt.chat, students, reply)
        pieces = self._chats.control_tokens.cut(wording.help_of(prompt, reply, self._method))
        pieces[0] = before + pieces[0]
        pieces[-1] += after
        return Draft(pieces, exchange, reply)

    def lesson(self, draft: Draft) -> Lesson:
        first, *rest = map(self._encode, draft.pieces)
        first = self._chats.with_bos(first) if self._is_plain else first
        prompt = np.concatenate([first, *filter(None, rest)], dtype=np.int32)
        lesson = Lesson(prompt, np.array(self._answer(draft), np.int32))
        if self._method == "sdpo":
            opening = max(len(self._encode(one)) for one in (wording.SOLUTION, wording.FEEDBACK))
            room = opening + self._advice_limit + len(self._encode(wording.CLOSING))
            lesson = lesson._replace(advice_at=len(first), advice_room=room)
        if lesson.length + self._reply_room > self._length:
            advice = f" and up to {lesson.advice_room:,} of advice" * bool(lesson.advice_room)
            raise BadRowError(
                None,
                f"gives the teacher a prompt of {len(prompt):,} tokens{advice}, which leaves no "
                f"room for {self._reply_room:,} more in {self._length:,}.",
                say("Raise {--max-length}, lower {--max-new-tokens}, or shorten the row."),
            )
        return lesson

    def _around_the_help(self, chat: Chat, students: str) -> tuple[str, str]:
        if self._is_plain:  # such a model goes on from its last words, so those must be the same
            return students, f"\n\n{students}"
        template = self._chats.template_for(chat)
        messages = [*(chat := self._chats.adapted(chat, template)).messages]
        # Many templates refuse a user's turn after a tool's, and models heed no orders in a tool's.
        at = max((at for at, one in enumerate(messages) if one["role"] == "user"), default=-1)
        messages[at] = messages[at] | {"content": messages[at]["content"] + _PLACE}
        before, place, after = template.prompt(messages, chat.tools).rpartition(_PLACE)
        if not place:
            fault = "has a last user turn that the chat template does not write whole."
            raise BadRowError(None, fault, say("Give another with {--chat-template}."))
        return before, after

    def _exchange(self, chat: Chat, students: str, reply: Message) -> Exchange:
        chat = chat._replace(messages=[*chat.messages, reply], replies=[len(chat.messages)])
        if not self._is_plain:
            template = self._chats.template_for(chat)
            return template.exchange(self._chats.adapted(chat, template).messages, chat.tools)
        if "tool_calls" in reply or "reasoning_content" in reply:
            fault = "has reasoning or a tool call, and the model has no chat template for it."
            raise BadRowError(None, fault, say("Give one with {--chat-template}."))
        self._chats.control_tokens.refuse_in(chat._replace(messages=[], text=reply["content"]))
        return Exchange(students, reply["content"])

    def _answer(self, draft: Draft) -> list[int]:
        if not (draft.exchange and draft.reply):
            return []
        if self._is_plain:
            prompt, answer = self._chats.encoder.encode_reply(*draft.exchange)
            answer = self._chats.endings.end_text(answer)
        else:
            prompt, answer, _ = self._chats.encode(draft.exchange, draft.reply)
        if (size := len(prompt) + len(answer)) > self._length:
            fault = f"has {size:,} tokens with its reply, and the limit is {self._length:,}."
            raise BadRowError(None, fault, say("Raise {--max-length}, or shorten the row."))
        return answer

    def _require_whole(self, context: str) -> None:
        size = sum(len(self._encode(one)) for one in self._chats.control_tokens.cut(context))
        if size > self._advice_limit:
            raise BadRowError(
                "privileged_context",
                f"has {size:,} tokens, and the teacher's advice may have {self._advice_limit:,}.",
                say("Shorten it, or raise {--max-new-tokens} to its length."),
            )
