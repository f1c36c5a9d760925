from types import SimpleNamespace

from millpond_platform.common.data_files import Columns, find_files
from millpond_platform.common.data_parts import Part
from millpond_platform.common.progress import Observer
from millpond_platform.common.sources import DataSource
from millpond_platform.data.readers.files import ReadOptions
from millpond_platform.data.source import open_source


class Notes(Observer):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


def one_source(*files):
    return [Part(DataSource(), files)]


def read(*paths, columns=(), encoding=None, largest=1 << 30, most=None, seed=17):
    options = ReadOptions(Columns(*columns), encoding, largest)
    notes = Notes()
    files = find_files(paths, (), notes.note).train
    with open_source(
        one_source(*files), options, seed=seed, split="train", most=most, observer=notes
    ) as source:
        return SimpleNamespace(
            chats=[source.chat(row) for row in source.rows],
            lines=[row.place.line for row in source.rows],
            ids=[row.id for row in source.rows],
            problems=source.problems.first,
            notes=notes.texts,
            dataset_hash=source.dataset_hash,
        )


def pairs_of(found):
    return [tuple(message["content"] for message in chat.messages) for chat in found.chats]
