"""What every storage must do. Each of these runs on a folder, on s3:// and on gs://."""

import io
import re
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest

from millpond.sources.arguments import Source, parsed, shown
from millpond.sources.locate import Sides, locate
from millpond_platform.common.data_parts import find_parts
from millpond_platform.common.errors import DataError
from millpond_platform.common.hashes import file_sha256, sha256
from millpond_platform.common.progress import Observer
from millpond_platform.system import bucket
from millpond_platform.system.bucket import impatiently
from millpond_platform.system.storage import Storage
from support.bucket import CREDENTIALS, frozen, running_bucket, running_gcs

LARGE = Random(0).randbytes(1 << 20) * 17 + b"end"  # more than one part of an upload
in_buckets = pytest.mark.parametrize("server", ["s3", "gs"], indirect=True)


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch, running_bucket() as bucket:
        for name, value in CREDENTIALS.items():
            patch.setenv(name, value)
        yield bucket


@pytest.fixture(scope="module")
def gs():
    with running_gcs() as gcs:
        yield gcs
        assert gcs.refused == []  # the documented role has no access to the bucket itself


@pytest.fixture(params=["folder", "s3", "gs"])
def server(request):
    return None if request.param == "folder" else request.getfixturevalue(request.param)


@pytest.fixture
def storage(server, tmp_path):
    return Storage.at(server.url if server else tmp_path).under(f"a+b@c.{uuid.uuid4().hex}")


@pytest.fixture
def short_waits(monkeypatch):
    def shorten():
        monkeypatch.setattr(bucket, "PATIENT_SECONDS", 0.1)
        monkeypatch.setattr(bucket, "IMPATIENT_SECONDS", 0.1)

    return shorten


class FailingHalfWay(io.BytesIO):
    def read(self, size=-1):
        if self.tell() > len(LARGE) - (1 << 20):
            raise ConnectionResetError
        return super().read(size)


def test_a_shared_file_outlives_its_source_and_is_read_in_part(storage):
    source = storage.under("a/source")
    source.write("file", b"0123456789")
    source.beside("copy").share(source, "file")
    source.write("file", b"replaced")
    storage.remove_folder("a/source")
    assert storage.read("a/copy/file") == b"0123456789"
    assert Storage.at(source.beside("copy").location).read_at("file", 3, 4) == b"3456"


@pytest.mark.parametrize("content", [b"", b"\0\xff", LARGE], ids=["empty", "small", "large"])
def test_what_is_written_is_read_back(storage, content):
    storage.write("a/written.gz", b"before")  # pyarrow would compress a file of that name
    storage.write("a/written.gz", memoryview(content))
    storage.copy_in("a/é copied", io.BytesIO(content))
    again = Storage.at(storage.under("a").location)
    assert again.names_in("") == ["written.gz", "é copied"]
    for name in again.names_in(""):
        with again.open(name) as file:
            assert file_sha256(file) == sha256(again.read(name)) == sha256(content)
        assert again.size(name) == len(content)


def test_a_listing_has_the_files_and_folders_of_one_level(storage):
    for name in ("c/1/state", "c/1/manifest", "c/2/deep/er", "c/file", "cc/other", "c.txt"):
        storage.write(name, b"x")
    assert storage.names_in("c") == ["1", "2", "file"]
    assert storage.names_in("c/1") == ["manifest", "state"]
    assert storage.names_in("") == ["c", "c.txt", "cc"]
    names = ("", "c", "c/2/deep", "c/file", "c/fil", "c/2/dee")
    assert [storage.exists(name) for name in names] == [True, True, True, True, False, False]
    assert [storage.is_folder(name) for name in names] == [True, True, True, False, False, False]


def test_what_is_missing_is_missing_alike(storage):
    assert (storage.exists("a"), storage.is_folder("a"), storage.names_in("a")) == (
        False,
        False,
        [],
    )
    for use in (storage.read, storage.open, storage.size):
        with pytest.raises(FileNotFoundError):
            use("a/b")
    storage.remove("a/b")
    storage.remove_folder("a/b")
    assert not storage.exists("a/b")


def test_a_folder_can_be_listed_while_another_worker_makes_it(tmp_path):
    storage = Storage.at(tmp_path)
    with ThreadPoolExecutor(1) as other_worker:
        for number in range(1000):
            making = other_worker.submit((tmp_path / str(number)).mkdir)
            while not making.done():
                assert storage.names_in(str(number)) == []


def test_a_removal_takes_what_it_names_and_can_be_done_twice(storage):
    for name in ("job/a", "job/b/c", "job2/a", "job2/b", "job.txt"):
        storage.write(name, b"x")
    for _ in range(2):
        storage.remove_folder("job")
        storage.remove("job2/a")
    assert (storage.names_in(""), storage.names_in("job2")) == (["job.txt", "job2"], ["b"])
    assert not storage.exists("job")


def test_a_write_that_raises_half_way_changes_nothing(storage):
    storage.write("old", b"as it was")
    for name in ("old", "new"):
        with pytest.raises(ConnectionResetError):
            storage.copy_in(name, FailingHalfWay(LARGE))
        with pytest.raises(TypeError):
            storage.write(name, "text")
    assert (storage.names_in(""), storage.read("old")) == (["old"], b"as it was")


@in_buckets
def test_a_whole_bucket_can_be_the_storage(server):
    storage = Storage.at(server.url.replace("/millpond?", "?"))
    storage.write("top/file", b"x")
    assert storage.is_folder("")
    assert "top" in storage.names_in("")
    storage.remove_folder("top")
    assert not storage.exists("top")


@in_buckets
def test_a_bucket_that_does_not_exist_holds_nothing(server):
    storage = Storage.at(server.url.replace("runs/", "mistyped/"))
    assert not storage.exists("run.json")


@in_buckets
def test_no_call_waits_long_for_a_bucket_that_is_silent(server, storage, short_waits):
    storage.write("a/file", LARGE)
    download, unread = storage.open("a/file"), storage.open("a/file")
    calls = [
        *(storage.exists, storage.is_folder, storage.size, storage.names_in),
        *(storage.read, storage.open, storage.remove, storage.remove_folder),
        lambda name: storage.write(name, b"x"),
        lambda name: storage.copy_in(name, io.BytesIO(b"x")),
        lambda _: download.read(),
    ]
    short_waits()
    with frozen(server.process):
        began = time.monotonic()
        for number, call in enumerate(calls):
            with pytest.raises(TimeoutError, match=r"not answered for 0\.1 seconds"):
                call(f"b/{number}")
        download.close()
        unread.close()
        assert time.monotonic() - began < 15


@in_buckets
def test_a_write_that_was_given_up_on_is_whole_and_overtakes_no_later_one(
    server, storage, short_waits, monkeypatch
):
    short_waits()
    with frozen(server.process):
        for name in ("once", "twice"):
            with pytest.raises(TimeoutError):
                storage.copy_in(name, io.BytesIO(LARGE))
    monkeypatch.undo()
    storage.write("twice", b"later")
    assert not storage.exists("once") or sha256(storage.read("once")) == sha256(LARGE)
    for thread in threading.enumerate():
        if thread.name == "bucket":
            thread.join()
    assert storage.read("twice")[:9] == b"later"


def test_an_impatient_caller_waits_in_vain_only_once(gs, monkeypatch):
    storage = Storage.at(gs.url)
    monkeypatch.setattr(bucket, "IMPATIENT_SECONDS", 0.1)
    with impatiently():
        with frozen(gs.process), pytest.raises(TimeoutError):
            storage.exists("a")
        with pytest.raises(TimeoutError):
            storage.exists("b")
    assert not storage.exists("b")


def test_a_long_call_is_waited_for_while_the_bucket_answers(monkeypatch):
    monkeypatch.setattr(bucket, "PATIENT_SECONDS", 0.9)

    def slow():
        time.sleep(1.2)
        return "done"

    assert bucket.ask("runs/a", slow, lambda: "an answer") == "done"


def test_a_command_that_gave_up_on_a_bucket_can_end(gs):
    program = (
        "from millpond_platform.system import bucket, storage\n"
        "bucket.PATIENT_SECONDS = 0.3\n"
        f"storage.Storage.at({gs.url!r}).write('a', b'')"
    )
    with frozen(gs.process):
        ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert ended.returncode == 1
    assert ended.stderr.endswith(b"The bucket has not answered for 0.3 seconds\n")


def test_files_are_listed_at_any_depth_with_their_sizes(storage):
    for name in ("a/b/c", "a/d", "ab"):
        storage.write(name, name.encode())
    sizes = {name: size for name, (size, _) in storage.files_in("a").items()}
    assert (sizes, storage.files_in("none")) == ({"a/b/c": 5, "a/d": 3}, {})


@in_buckets
def test_data_is_fetched_from_a_bucket(storage):
    notes, names = [], ["a b.csv", "more/b.csv", "test.csv"]
    for name in (*names, "notes.md", ".hidden.csv"):
        storage.write(name, name.encode())
    label = shown(storage.location)
    assert re.fullmatch(r"(s3|gs)://runs/millpond/a\+b@c\.\w+", label)

    def fetched(url):
        with ExitStack() as stack:
            data = locate(Sides([parsed(Source(url))]), Observer(), stack)
            found = [
                (source.name, source.weight, [file.read_text() for file in files])
                for side in find_parts(data, notes.append)
                for source, files in side
            ]
        assert not any(path.exists() for path in data.train)
        return found

    assert fetched(f"{storage.location}#weight=2") == [
        (label, 2, names[:2]),
        (label, None, names[2:]),
    ]
    assert [label in note for note in notes] == [True, True]
    assert fetched(f"{storage.location}#split=test") == [(f"{label}#split=test", None, names[2:])]
    assert fetched(storage.under("test.csv").location) == [(f"{label}/test.csv", None, names[2:])]
    assert fetched(storage.under("*b.csv").location) == [(f"{label}/*b.csv", None, names[:1])]
    for name, words in {"none.csv": "No such file", "notes.md": "does not read .md"}.items():
        with pytest.raises(DataError, match=words):
            fetched(storage.under(name).location)
