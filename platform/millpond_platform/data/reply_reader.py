"""Sorts a reply's text, as it comes, into reasoning, content and tool calls.

Nothing is handed on that later text could take back, such as the first half of a stop string.
"""

import secrets
from collections.abc import Collection

from millpond_platform.contracts.chat import ChatRequest, Delta, Function, ToolCall
from millpond_platform.data.call_formats import OPENERS, Call, read_calls
from millpond_platform.data.encoder import any_of
from millpond_platform.data.prompting import Prompt

_THINKING = {"<think>": "</think>", "<|channel>thought": "<channel|>"}
_OPENER = any_of(OPENERS)


class ReplyReader:
    def __init__(self, prompt: Prompt, request: ChatRequest, special: Collection[str]) -> None:
        self._prompt, self._tools = prompt, request.offered_tools
        self._most_calls = None if request.parallel_tool_calls else 1
        self._stop, self._special = any_of(request.stop), any_of(special)
        marks = [*request.stop, *special, *_THINKING, *_THINKING.values(), *OPENERS]
        self._beginnings = {mark[:end] for mark in marks for end in range(1, len(mark))}
        self._longest_mark = max(map(len, marks))
        self._text, self._given = "", (0, 0)
        self.has_met_a_stop = False

    def read(self, more: str) -> Delta:
        self._text += more
        if found := self._stop.search(self._text):
            self._text, self.has_met_a_stop = self._text[: found.start()], True
        text = self._text
        starts = range(max(len(text) - self._longest_mark, 0), len(text))
        sure = text[: next((at for at in starts if text[at:] in self._beginnings), None)]
        if self._prompt.lead.startswith(sure):
            return Delta()
        reasoning, answer = self._apart(sure)
        content = self._before_calls(answer)
        # Space before a call is the template's, and a blank may yet turn into a think block.
        return self._news(
            reasoning, content.rstrip() if self._tools or answer.isspace() else content
        )

    def finish(self) -> Delta:
        reasoning, answer = self._apart(self._text)
        content = self._before_calls(answer)
        calls = read_calls(answer[len(content) :].strip(), self._tools) if self._tools else []
        delta = self._news(reasoning, content.rstrip() if calls else answer)
        delta.tool_calls = [_shown(*one) for one in enumerate(calls[: self._most_calls])]
        return delta

    def _apart(self, text: str) -> tuple[str, str]:
        lead = self._prompt.lead
        if lead.strip() and text.startswith(lead):
            return "", text.removeprefix(lead)
        opened = ("<think>" * self._prompt.opens_thinking + text).lstrip()
        for start, end in _THINKING.items():
            if opened.startswith(start):
                reasoning, _, answer = opened.removeprefix(start).partition(end)
                return reasoning.strip(), answer.lstrip("\n")
        return "", text.removeprefix(lead)

    def _before_calls(self, answer: str) -> str:
        if not self._tools:
            return answer
        if answer.lstrip().startswith("{"):
            return ""
        return answer[: found.start()] if (found := _OPENER.search(answer)) else answer

    def _news(self, *texts: str) -> Delta:
        """Without control tokens, which could not be sent back as a turn of the chat."""
        reasoning, content = (self._special.sub("", text) for text in texts)
        given, self._given = self._given, (len(reasoning), len(content))
        return Delta(
            reasoning_content=reasoning[given[0] :] or None, content=content[given[1] :] or None
        )


def _shown(index: int, call: Call) -> ToolCall:
    name = secrets.token_hex(5)[:9]  # Mistral's template takes only nine letters and digits
    return ToolCall(index=index, id=name, function=Function(**call._asdict()))
