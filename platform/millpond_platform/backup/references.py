"""What a database says of the storage: which files it refers to, and what changes with them."""

from dataclasses import dataclass

from sqlalchemy import func, select

from millpond_platform.backup.snapshots import tables_of
from millpond_platform.store.database import Database

# A team's folders in which each name is that of a row, in the table of the same name.
_NAMED_BY = {"files": "id", "uploads": "id", "bundles": "manifest_hash"}


@dataclass(frozen=True)
class References:
    # By team, table and id. A row's mark changes whenever its files may no longer fit the old row.
    marks: dict[tuple[str, str, str], object]
    unfinished: set[str]  # the ids of jobs
    paths: set[str]  # of the rows of `_NAMED_BY`
    upload_hashes: dict[str, str]  # by path

    @property
    def teams(self) -> list[str]:
        return sorted({team for team, _, _ in self.marks})

    @property
    def jobs(self) -> list[tuple[str, str, object]]:
        """Returns the team, id and mark of each. Those that still change come last."""
        found = [(team, id, mark) for (team, of, id), mark in self.marks.items() if of == "jobs"]
        return sorted(found, key=lambda job: job[1] in self.unfinished)

    def includes(self, path: str) -> bool:
        """Tells whether a team's file belongs in a backup, unlike an upload that came later."""
        parts = path.split("/")
        return parts[2] not in _NAMED_BY or "/".join(parts[:4]) in self.paths

    def holds_in(self, later: "References") -> bool:
        """Tells whether files that were copied between the two still fit this one."""
        return self.marks.items() <= later.marks.items()


def read_references(database: Database) -> References:
    found = References({}, set(), set(), {})
    with database.engine.connect() as connection:
        tables = tables_of(connection)
        job_id = tables["attempts"].c.job_id
        attempts = dict(connection.execute(select(job_id, func.count()).group_by(job_id)).all())
        for name, table in tables.items():
            if not {"number", "id", "team"} <= {*table.c.keys()}:  # as an `Owned` row has
                continue
            for row in connection.execute(select(table)).mappings():
                if row.get("deleted_at"):  # a job, whose files may not have gone yet
                    continue
                mark: object = row.get("status")
                if name == "jobs" and row["completed_at"] is None:
                    # Within one attempt its folder may be ahead, as after any outage.
                    mark = attempts.get(row["id"], 0)
                    found.unfinished.add(row["id"])
                elif name == "jobs":
                    mark = dict(row)
                found.marks[row["team"], name, row["id"]] = mark
                if name in _NAMED_BY:
                    found.paths.add(path := f"teams/{row['team']}/{name}/{row[_NAMED_BY[name]]}")
                    if name == "files":
                        found.upload_hashes[path] = row["sha256"]
    return found
