"""A real PostgreSQL for the tests, on loopback and in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from support.runs import free_port


def find_programs():
    """Debian keeps them off the PATH."""
    found = [
        *filter(None, [shutil.which("initdb")]),
        *Path("/usr/lib/postgresql").glob("*/bin/initdb"),
    ]
    return Path(found[0]).parent if found else None


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # it will not run as root
        if self._owner:
            shutil.chown(folder, **self._owner)
        self._run("initdb", "--username=millpond", "--auth=trust", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-l", f"{self._folder}/log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self):
        """Gives the URL of an empty one."""
        server, name = f"postgresql://millpond@127.0.0.1:{self._port}", f"test_{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, cwd=self._folder, **self._owner
        )


@contextmanager
def running_postgres():
    if not (programs := find_programs()):
        assert not os.environ.get("MILLPOND_TESTS_NEED_POSTGRES"), "PostgreSQL is not installed"
        pytest.skip("PostgreSQL is not installed, so the store was tested on SQLite alone")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        postgres = Postgres(programs, folder)
        postgres.start()
        try:
            yield postgres
        finally:
            postgres.stop()
