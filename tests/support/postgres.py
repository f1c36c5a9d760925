"""A real PostgreSQL for the tests, on loopback and in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from support.runs import free_port


def find_programs():
    """Debian keeps them off the PATH."""
    found = [
        *filter(None, [shutil.which("initdb")]),
        *Path("/usr/lib/postgresql").glob("*/bin/initdb"),
    ]
    return Path(found[0]).parent if found else None


@contextmanager
def postgres_server(programs):
    """Gives a function that makes an empty database, and returns its URL."""
    owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # it will not run as root
    port = free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if owner:
            shutil.chown(folder, **owner)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=folder, **owner)

        def new_database():
            name = f"test_{uuid.uuid4().hex}"
            with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"{server}/{name}"

        server = f"postgresql://millpond@127.0.0.1:{port}"
        run("initdb", "--username=millpond", "--auth=trust", "--encoding=UTF8", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c fsync=off"
        run("pg_ctl", "start", "--wait", "-l", f"{folder}/log", "-o", options)
        try:
            yield new_database
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
