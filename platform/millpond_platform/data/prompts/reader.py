"""Makes a prompt of a row of any data: prompts, chats, pairs, preferences or OpenPond's tasks."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from millpond_platform.chat.messages import Chat
from millpond_platform.chat.parsing.builder import (
    CHAT_SETTINGS,
    holds_messages,
    is_whole_chat,
)
from millpond_platform.chat.parsing.labels import Numbers, is_marked_bad
from millpond_platform.chat.parsing.preferences import preference_fault
from millpond_platform.chat.parsing.turns import refuse_media, take_bookkeeping
from millpond_platform.chat.parsing.values import (
    Fields,
    as_fields,
    is_blank,
    is_empty,
)
from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.text import plain_key, typeable
from millpond_platform.data.preferences.reader import PreferenceReader
from millpond_platform.data.prompts.layouts import VERL_ANSWER, PromptLayout, find_prompt_layout
from millpond_platform.data.prompts.parts import (
    answer_in,
    chat_of,
    prompt_of_task,
    without_last_reply,
)
from millpond_platform.data.prompts.prompt import Prompt, columns_of, text_of
from millpond_platform.data.prompts.solutions import context_in, for_teacher, solution_in
from millpond_platform.data.shapes import (
    CHAT_KEYS,
    MAX_IGNORED_KEPT,
    MAX_SHAPES_NAMED,
    RowReader,
    UnknownShapeError,
    is_gemini_chat,
    own_id_in,
    refuse_lone_message,
    refuse_whole_columns,
)
from millpond_platform.data.tasks import is_task, refuse_held_out_task

_DEMONSTRATIONS = {"completion", "response", "output"}  # which a label may mark as bad
_OWN_REPLIES = {"", *_DEMONSTRATIONS}
_NEVER_NOTED = {*CHAT_SETTINGS, "id", ""}

Row = Mapping[str, Any]


class PromptReader:
    """Reads each row by its own columns. Only those of its prompt reach the policy."""

    def __init__(
        self, columns: Columns, *, for_training: bool = True, numbers: Numbers | None = None
    ) -> None:
        self._columns, self._for_training, self._numbers = columns, for_training, numbers
        self._pairs = PreferenceReader(Columns(columns.prompt, method="dpo"), numbers=numbers)
        self._layouts: dict[PromptLayout, None] = {}
        self._unseen: list[str] = []  # of the row that is being read
        self.shapes: dict[str, None] = {}
        self.ignored: dict[str, None] = {}  # the columns that only the graders see
        self.empty_prompts: Counter[str] = Counter()
        self.longer_chats = 0  # whose earlier replies SFT would train, and SDFT does not

    def read(self, row: Row) -> tuple[str | None, Prompt]:
        """Returns the row's own id, if it has one, and its prompt."""
        fields = as_fields(row, None)
        refuse_media(fields)
        self._unseen = []
        columns = columns_of(row)
        source = ""  # the expected answer's column, unless it is the chat's own reply
        if not (self._columns.prompt or self._columns.completion) and is_task(fields):
            if self._for_training:
                refuse_held_out_task(fields)
            shape, prompt = "OpenPond tasks", prompt_of_task(fields, columns)
        elif not self._columns.completion and preference_fault(row, is_whole_chat):
            shape, prompt = self._of_preferences(row, columns)
        else:
            shape, prompt, source = self._of_columns(row, fields, columns)
        if prompt.chat.messages[-1]["role"] == "system":
            raise BadRowError(None, "has no user turn to reply to.", "Add one, or remove the row.")
        take_bookkeeping(prompt.chat.messages)
        prompt, taught = self._with_help(row, prompt, source)
        shape += f", with {taught[0]} for the teacher" if taught and taught[0] != source else ""
        for name in self._unseen:
            if name not in taught and len(self.ignored) < MAX_IGNORED_KEPT:
                self.ignored[name] = None
        if len(self.shapes) < MAX_SHAPES_NAMED:
            self.shapes[shape] = None
        return own_id_in(fields), prompt

    def _with_help(self, row: Row, prompt: Prompt, source: str) -> tuple[Prompt, list[str]]:
        """Returns the prompt with what only a teacher is shown, and the columns of that."""
        method = self._columns.method
        context = context_in(row) if method in ("opsd", "sdft", "sdpo") else None
        prompt = prompt._replace(context=context.text if context else None)
        if method not in ("opsd", "sdft"):
            return prompt._replace(reply=None), [context.name] if context else []
        # To SDFT the reply that SFT would train is the demonstration, whatever else the row has.
        is_shown = method == "sdft" and prompt.expected and plain_key(source) in _OWN_REPLIES
        solution = None if is_shown or self._columns.completion else solution_in(row)
        prompt = for_teacher(prompt, solution, context)
        take_bookkeeping([prompt.reply] if prompt.reply else [])
        names = [context.name] if context else [solution.name] if solution else []
        return prompt, names if context else [*names, *filter(None, [source])]

    def _of_preferences(self, row: Row, columns: dict[str, Any]) -> tuple[str, Prompt]:
        layout, sides = self._pairs.sides(row)
        best = max(sides, key=lambda side: side.label)
        if best.chat.text is not None:
            fault = "compares texts that have no prompt."
            raise UnknownShapeError(None, fault, "Add a prompt column.")
        self._note_unseen(row, {*map(plain_key, layout.columns), "history", "instructions"})
        prompt = Prompt.before(best.chat, best.chat.replies[-1], columns)
        is_tied = all(side.label == best.label for side in sides)
        return f"the prompts of {layout}", prompt._replace(expected=None) if is_tied else prompt

    def _of_columns(
        self, row: Row, fields: Fields, columns: dict[str, Any]
    ) -> tuple[str, Prompt, str]:
        layout = self._layout(row, fields)
        try:
            chat, joined = chat_of(row, fields, layout)
        except BadRowError as fault:
            own_names = (typeable(name) for name in row if plain_key(name) == fault.field)
            fault.field = next(own_names, fault.field)
            refuse_whole_columns([row[name] for name in (*layout.prompts, *layout.answers[:1])])
            RowReader(Columns()).refuse_wrapper(row, layout.prompts)
            raise
        if isinstance(self._columns.prompt, tuple):
            self.empty_prompts.update(name for name in layout.prompts if is_empty(row[name]))
        self._note_unseen(row, {*map(plain_key, layout.prompts), *joined})
        if len(self._layouts) < MAX_SHAPES_NAMED:
            self._layouts[layout] = None

        shown = " + ".join(layout.prompts)
        prompt = without_last_reply(chat, columns)
        has_reply = len(prompt.chat.messages) < len(chat.messages)
        answers = ((name, answer_in(row[name], name)) for name in layout.answers)
        name, answer = next(((name, one) for name, one in answers if one), ("", None))
        if self._columns.method == "sdft" and plain_key(layout.prompts[0]) != "prompt":
            is_chat = plain_key(layout.prompts[0]) in (*CHAT_KEYS, "contents")
            has_help = prompt.expected or answer or context_in(row) or solution_in(row)
            if is_chat and chat.replies and not (has_help or layout.is_named):
                # As in SFT, what follows the last trained reply teaches nothing.
                prompt, has_reply = Prompt.before(chat, chat.replies[-1], columns), True
            self.longer_chats += any(at < len(prompt.chat.messages) for at in chat.replies)
        if has_reply and answer and plain_key(layout.prompts[0]) == "prompt":
            cause = f"ends with a reply, and the policy cannot go on from one. {name} has the "
            raise BadRowError(shown, cause + "answer, so end it with a user's turn.")
        if has_reply and not (layout.is_named or name == VERL_ANSWER):
            is_bad = is_marked_bad(row, self._numbers)
            shape = f"chats in {shown}, expecting the last reply"
            return shape, prompt._replace(expected=None) if is_bad else prompt, ""
        if plain_key(name) in _DEMONSTRATIONS and is_marked_bad(row, self._numbers):
            answer = None
        thinks = Chat([answer], [0]).has_reasoning if answer else False
        prompt = prompt._replace(expected=text_of(answer) if answer else None, has_reasoning=thinks)
        prompt = prompt._replace(reply=answer)
        source = name + ".ground_truth" * (name == VERL_ANSWER)
        return f"prompts in {shown}" + f", expecting {source}" * bool(name), prompt, name

    def _note_unseen(self, row: Row, seen: Collection[str]) -> None:
        unseen = (name for name in row if plain_key(name) not in seen)
        self._unseen = [
            name
            for name in unseen
            if plain_key(name) not in _NEVER_NOTED and not is_empty(row[name])
        ]

    def _layout(self, row: Row, fields: Fields) -> PromptLayout:
        # In a table that mixes shapes, a row has empty cells under the other shapes' columns.
        filled = tuple(name for name in row if not is_blank(row[name]))
        chat = _chat_column(row, fields, self._columns)
        try:
            with suppress(UnknownShapeError):
                layout = find_prompt_layout(tuple(row), chat, self._columns)
                if self._columns.prompt or set(layout.prompts) & set(filled):
                    return layout
            with suppress(UnknownShapeError):
                return find_prompt_layout(filled, chat, self._columns)
            return find_prompt_layout(tuple(row), chat or _blank_chat(row), self._columns)
        except UnknownShapeError:
            RowReader(Columns()).refuse_wrapper(row, row, alone=len(row) == 1)
            for name in (name for layout in self._layouts for name in layout.prompts):
                if plain_key(name) not in fields:
                    raise BadRowError(name, "is missing. Add it, or remove the row.") from None
            refuse_lone_message(row)
            raise


def _chat_column(row: Row, fields: Fields, columns: Columns) -> str | None:
    """Returns the column with the row's messages. TRL's `prompt` goes before a whole chat."""
    spelling = {plain_key(name): name for name in row}
    if holds_messages(fields.get("prompt")):
        return spelling["prompt"]
    if columns.completion and is_whole_chat(fields.get(named := plain_key(columns.completion))):
        return spelling[named]
    keys = [*CHAT_KEYS, *["contents"] * is_gemini_chat(fields)]
    return next((spelling[key] for key in keys if not is_blank(fields.get(key))), None)


def _blank_chat(row: Row) -> str | None:
    return next((name for name in row if plain_key(name) in CHAT_KEYS), None)
