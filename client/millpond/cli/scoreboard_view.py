"""Shows and saves the scores of evaluations."""

from pathlib import Path

from millpond.cli.terminal import Terminal
from millpond_platform.common.errors import FolderError
from millpond_platform.results.scoreboard import HEADER, Scoreboard

SCORES_FILE = "scores.json"


def show_scoreboard(terminal: Terminal, board: Scoreboard) -> None:
    if terminal.as_json:
        terminal.print_json(board.model_dump(mode="json"))
        return
    columns = len(HEADER) - (len(board.subjects) == 1)
    if rows := board.table():
        terminal.print()
        terminal.print_table(HEADER[:columns], (row[:columns] for row in rows))
    if board.notes:
        terminal.print("\n" + "\n".join(board.notes))


def make_room(out: Path) -> None:
    """Makes the folder before anything is spent, and refuses one that has scores."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / SCORES_FILE).touch(exist_ok=False)
        (out / SCORES_FILE).unlink()
    except OSError as error:
        cause = f"Cannot make {error.filename}: {error.strerror}."
        raise FolderError(f"{cause} Give --out a new folder.") from None


def save(board: Scoreboard, out: Path) -> Path:
    try:
        (path := out / SCORES_FILE).write_bytes(board.to_json())
    except OSError as error:
        raise FolderError(f"Cannot write {out / SCORES_FILE}: {error.strerror}.") from None
    return path
