"""Reads the rows whose replies a reward model is to score, whether or not they are compared."""

from contextlib import suppress
from dataclasses import replace

from millpond_platform.chat.comparison import Comparison, Side
from millpond_platform.chat.parsing.labels import Numbers
from millpond_platform.chat.parsing.verdicts import BETWEEN
from millpond_platform.common.data_files import Columns
from millpond_platform.data.preferences.layouts import find_layout
from millpond_platform.data.preferences.reader import LeftOut, PreferenceReader, Row
from millpond_platform.data.shapes import RowReader, UnknownShapeError


class ScoredReplyReader(PreferenceReader):
    def __init__(self, columns: Columns, *, numbers: Numbers | None = None) -> None:
        super().__init__(columns, numbers=numbers)
        self._labelled = PreferenceReader(replace(columns, method="kto"), numbers=numbers)
        self._plain = RowReader(replace(columns, method="sft"), for_training=False, numbers=numbers)

    def read(self, row: Row) -> tuple[str | None, list[Comparison] | LeftOut]:
        try:
            return super().read(row)
        except UnknownShapeError:
            layout = find_layout(tuple(row), self._columns)
            if layout and layout.kind != "label":
                raise
        with suppress(UnknownShapeError):
            return self._labelled.read(row)
        own_id, chat = self._plain.read(row)
        if chat.replies:  # the last is the one that is scored
            chat = chat._replace(messages=chat.messages[: chat.replies[-1] + 1])
        return own_id, [Comparison.of([Side(chat, BETWEEN)])]
