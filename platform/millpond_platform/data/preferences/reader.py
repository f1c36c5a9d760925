"""Makes comparisons of a row of preference data, as the training method needs them."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from operator import attrgetter
from typing import Any

from millpond_platform.chat.comparison import MAX_CANDIDATES, Comparison, Side, gist_of
from millpond_platform.chat.messages import Chat
from millpond_platform.chat.parsing.builder import CHAT_SETTINGS, holds_messages
from millpond_platform.chat.parsing.content import first_of
from millpond_platform.chat.parsing.labels import Numbers, refuse_labelled_row
from millpond_platform.chat.parsing.masks import as_flag
from millpond_platform.chat.parsing.preferences import REPLIES, is_better_reply
from millpond_platform.chat.parsing.turns import refuse_media, take_bookkeeping
from millpond_platform.chat.parsing.values import (
    Fields,
    as_fields,
    as_list,
    as_required_text,
    is_empty,
)
from millpond_platform.chat.parsing.verdicts import read_label, read_scores, read_winner
from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.messages import say
from millpond_platform.common.text import listed, plain_key
from millpond_platform.data.preferences.layouts import CHATS, SCORE, Layout, find_layout
from millpond_platform.data.preferences.sides import Opening
from millpond_platform.data.shapes import (
    ABOUT_A_DOCUMENT,
    MAX_IGNORED_KEPT,
    MAX_SHAPES_NAMED,
    RowReader,
    UnknownShapeError,
    own_id_in,
    refuse_whole_columns,
)
from millpond_platform.packing.forest import CHOSEN, REJECTED

_SETTINGS = {*CHAT_SETTINGS, "history", "instructions", "id", ""}
_TEXT_KEYS = (*REPLIES, "text", "content", "reply", "generation", "messages")

Row = Mapping[str, Any]


class LeftOut(Enum):
    """Why a row that is not bad has nothing to teach."""

    EQUAL = "equal"
    TIED = "tied"
    EQUAL_ONCE_CUT = "equal once cut"


class PreferenceReader:
    """Reads each row by its own columns, for the method that `columns` names."""

    def __init__(self, columns: Columns, *, numbers: Numbers | None = None) -> None:
        self._columns, self._method, self._numbers = columns, columns.method, numbers
        self.shapes: dict[str, Layout] = {}
        self.ignored: dict[str, None] = {}
        self.empty_prompts: Counter[str] = Counter()
        self.are_texts: bool | None = None
        self.narrowed = 0  # lists of which only the best and the worst replies are used

    def read(self, row: Row) -> tuple[str | None, list[Comparison] | LeftOut]:
        """Returns the row's own id, if it has one, and the rows to train that it gives."""
        fields = as_fields(row, None)
        refuse_media(fields)
        if unpacked := _bedrock_pair(row):
            row, fields = unpacked, as_fields(unpacked, None)
        layout = self._layout(row)
        try:
            layout, sides = self._sides(row, fields, layout)
        except BadRowError:
            refuse_whole_columns([row[name] for name in layout.columns if name in row])
            raise
        is_text = any(side.chat.text is not None for side in sides)
        known = {"id", ""} if is_text else _SETTINGS
        unused = [
            name
            for name, value in row.items()
            if name not in layout.columns and plain_key(name) not in known and not is_empty(value)
        ]
        if is_text:
            if any(side.chat.text is None for side in sides):
                fault = "compares a whole chat with a text that has no prompt."
                raise BadRowError(None, fault, "Write all of them as whole chats.")
            self._require_no_prompt(row, layout, unused)
        self._require_one_kind(is_text=is_text)
        refuse_labelled_row(row, unused, None, self._numbers)
        for side in sides:
            unused += [f"messages[].{key}" for key in take_bookkeeping(side.chat.messages)]
        if len(self.shapes) < MAX_SHAPES_NAMED:
            self.shapes[str(layout) + " (plain text)" * is_text] = layout
        self.ignored |= dict.fromkeys(unused[: max(MAX_IGNORED_KEPT - len(self.ignored), 0)])
        if isinstance(self._columns.prompt, tuple):
            self.empty_prompts.update(name for name in layout.prompts if is_empty(row[name]))
        return own_id_in(fields), self._comparisons(sides)

    def sides(self, row: Row) -> tuple[Layout, list[Side]]:
        """Returns all the row's replies as whole chats, whether or not one is preferred."""
        return self._sides(row, as_fields(row, None), self._layout(row))

    def _layout(self, row: Row) -> Layout:
        layout = find_layout(tuple(row), self._columns)
        if layout is None:
            raise self._unjudged(row)
        has_a_flag = (
            layout.kind == "pair"
            and not (self._columns.completion or is_better_reply(layout.replies[0]))
            and plain_key(layout.replies[1]) == "rejected"
            and as_flag(row[layout.replies[1]]) in (0, 1)
        )
        if self._method != "kto" and (layout.kind == "label" or has_a_flag):
            fault = say(
                "has one reply in a row, with a label in {label}, and {--method} {method} compares "
                "replies. Train on labelled rows with {--method} kto, or on good replies alone "
                "with {--method} sft.",
                label=listed(layout.verdicts or layout.replies[1:]),
                method=self._method,
            )
            raise UnknownShapeError(None, fault)
        return layout

    def _unjudged(self, row: Row) -> BadRowError:
        """Says what a row lacks in which no reply is judged."""
        for layout in self.shapes.values():
            for name in layout.replies + layout.verdicts:
                if plain_key(name) not in map(plain_key, row):
                    return BadRowError(name, "is missing. Add it, or remove the row.")
        needs = "a chosen and a rejected reply, two replies with a winner, or replies with scores"
        if self._method == "kto":
            needs = "a reply with a label of true or false, or a chosen and a rejected reply"
        advice: str = "Rename the columns."
        plain = RowReader(Columns(self._columns.prompt, self._columns.completion))
        try:
            plain.read(row)
            advice = say("To train on these rows as they are, use {--method} sft.")
        except BadRowError:
            plain.refuse_wrapper(row, row, alone=len(row) == 1)
        fault = "has the columns {names}, and {--method} {method} needs {needs}. {advice}"
        values = {"names": listed(row), "method": self._method, "needs": needs, "advice": advice}
        return UnknownShapeError(None, say(fault, **values))

    def _sides(self, row: Row, fields: Fields, layout: Layout) -> tuple[Layout, list[Side]]:
        used = set(map(plain_key, layout.columns))
        settings = {key: value for key, value in fields.items() if key not in used}
        opening = Opening({name: row[name] for name in layout.prompts}, settings)
        if layout.kind == "list":
            return _listed_sides(row, layout, opening)
        first, *others = layout.replies
        chats = [opening.followed_by(row[first], first)]
        for name in others:
            if first in layout.prompts and not _opens_a_chat(row[name], name):
                other = opening.before_the_last_reply(chats[0]).followed_by(row[name], name)
                chats.append(other._replace(variables=chats[0].variables))
            else:
                chats.append(opening.followed_by(row[name], name))
        verdicts = {name: row[name] for name in layout.verdicts}
        if layout.kind == "label":
            labels = [read_label(name, value, self._numbers) for name, value in verdicts.items()]
        elif layout.kind == "vote":
            labels = read_winner(verdicts, layout.replies, self._numbers)
        elif layout.kind == "scores":
            labels = read_scores(layout.verdicts[0], verdicts)
        else:
            labels = [CHOSEN, REJECTED]
        return layout, list(map(Side, chats, labels))

    def _require_no_prompt(self, row: Row, layout: Layout, unused: list[str]) -> None:
        """Lets only a reward model score plain text, and only if no column may be its prompt."""
        may_be_prompts = [
            name
            for name in unused
            if as_flag(row[name]) is None and not ABOUT_A_DOCUMENT.fullmatch(plain_key(name))
        ]
        if may_be_prompts and not _has_buckets(layout):
            fault = (
                "has no column that is known as a prompt. Choose {--prompt-column} from: {names}."
            )
            raise UnknownShapeError(None, say(fault, names=listed(may_be_prompts)))
        if self._method != "reward_model":
            fault = (
                "has texts with no prompt in {names}, and {--method} {method} trains replies to a "
                "prompt. Add a prompt column"
            )
            fault += "." if layout.kind == "label" else ", or use {--method} reward_model."
            names = listed(layout.replies)
            raise UnknownShapeError(None, say(fault, names=names, method=self._method))

    def _require_one_kind(self, *, is_text: bool) -> None:
        """Keeps a row that has lost its prompt from being scored as plain text among chats."""
        if self.are_texts not in (None, is_text):
            own, others = ("no", "one") if is_text else ("a", "none")
            fault = f"has {own} prompt, and the rows before it have {others}."
            raise BadRowError(None, fault, "Give every row a prompt, or none.")
        self.are_texts = is_text

    def _comparisons(self, sides: list[Side]) -> list[Comparison] | LeftOut:
        distinct: dict[tuple[str, ...], Side] = {}
        for side in sides:
            distinct.setdefault(gist_of(side.chat), side)
        if len(distinct) == 1 < len(sides):
            return LeftOut.EQUAL
        sides = list(distinct.values())
        if self._method == "reward_model":
            return [Comparison.of(sides)]
        if self._method == "kto":
            judged = [side for side in sides if side.label in (CHOSEN, REJECTED)]
            self.narrowed += 0 < len(judged) < len(sides)
            return [Comparison.of([side]) for side in judged] or LeftOut.TIED
        best, worst = max(sides, key=attrgetter("label")), min(sides, key=attrgetter("label"))
        if best.label == worst.label:
            return LeftOut.TIED
        self.narrowed += len(sides) > 2
        return [Comparison.of([Side(best.chat, CHOSEN), Side(worst.chat, REJECTED)])]


def _opens_a_chat(value: Any, field: str) -> bool:
    with suppress(BadRowError):
        return holds_messages(value) and len(Opening({}, {}).followed_by(value, field).messages) > 1
    return False


def _has_buckets(layout: Layout) -> bool:
    return tuple(map(plain_key, layout.verdicts)) == ("bucket",)


def _listed_sides(row: Row, layout: Layout, opening: Opening) -> tuple[Layout, list[Side]]:
    """Reads a list of replies, whose scores are in them or in a list beside them."""
    [name] = layout.replies
    items = as_list(row[name], name)
    if not 2 <= len(items) <= MAX_CANDIDATES:
        fault = f"needs from 2 to {MAX_CANDIDATES} replies, and has {len(items):,}."
        raise BadRowError(name, fault, "Change the list, or remove the row.")
    own = sorted(items[0], key=_usual_first) if isinstance(items[0], dict) else []
    if key := next((key for key in own if SCORE.fullmatch(plain_key(key))), None):
        layout = layout._replace(verdicts=(key,))
        scores = {
            f"{name}[{at}].{key}": as_fields(item, f"{name}[{at}]").get(plain_key(key))
            for at, item in enumerate(items)
        }
    elif layout.verdicts:
        [key] = layout.verdicts
        scores = {f"{key}[{at}]": score for at, score in enumerate(as_list(row[key], key))}
        if len(scores) != len(items):
            fault = f"has {len(scores):,} items, and {name} has {len(items):,}. Score each reply."
            raise BadRowError(key, fault)
    else:
        raise BadRowError(name, "has no scores. Give each reply a score, or add a list of scores.")
    chats = []
    for at, item in enumerate(items):
        field, value = f"{name}[{at}]", _reply_in(item, key)
        if _has_buckets(layout) and not layout.prompts:
            chats.append(Chat([], [], text=as_required_text(value, field)))
        else:
            chats.append(opening.followed_by(value, field))
    return layout, list(map(Side, chats, read_scores(key, scores)))


def _usual_first(key: str) -> tuple[bool, str]:
    """Orders keys whatever the file's own order, since Parquet and JSON writers may change it."""
    return plain_key(key) not in ("bucket", "overallscore", "score"), plain_key(key)


def _reply_in(item: Any, score: str) -> Any:
    if not isinstance(item, dict):
        return item
    if holds_messages(item):
        return {key: value for key, value in item.items() if key != score}
    return first_of(as_fields(item, None), _TEXT_KEYS)


def _bedrock_pair(row: Row) -> Row | None:
    """Moves the candidates out of the last message, which is where Bedrock keeps a pair."""
    name = next((name for name in row if plain_key(name) in CHATS), None)
    if name is None or (isinstance(row[name], str) and "candidates" not in row[name]):
        return None
    with suppress(BadRowError):
        *prompt, last = as_list(row[name], name) or [None]
        replies = {
            plain_key(str(candidate.get("preferencelabel"))): candidate.get("content")
            for item in as_list(as_fields(last, name).get("candidates"), name)
            for candidate in [as_fields(item, name)]
        }
        if replies.keys() == {"preferred", "nonpreferred"}:
            sides = {key: [{"role": "assistant", "content": to}] for key, to in replies.items()}
            return {**row, name: prompt, **sides}
    return None
