"""A store in one file, for processes on one machine."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thinwire import ThinwireError
from thinwire.recipes.robot.stores.store import Unreachable

FORMAT = 1

_PATIENCE_SECONDS = 3
_SETUP = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS episodes (name TEXT PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, content BLOB);
PRAGMA user_version = {FORMAT};
"""
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_ADVICE = {
    **dict.fromkeys(
        (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
        ". It holds only episodes on their way, so its folder can be deleted",
    ),
    **dict.fromkeys((sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN), ". Its disk may be full"),
}


class SQLiteStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    def __str__(self) -> str:
        return f"SQLite in {self._path}"

    def offer(self, name: str, episode: bytes, limit: int) -> bool:
        others = "SELECT count(*) FROM episodes WHERE name != ?1"
        self._run(
            f"REPLACE INTO episodes SELECT ?1, ?2 WHERE ({others}) < ?3", name, episode, limit
        )
        return self._run("SELECT changes()") == [1]

    def waiting(self) -> list[str]:
        return self._run("SELECT CAST(name AS TEXT) FROM episodes WHERE name NOT NULL")

    def episode(self, name: str) -> bytes | None:
        return self._content("episodes", name)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            self._run("DELETE FROM episodes WHERE CAST(name AS TEXT) = ?", name)

    def write(self, note: str, content: bytes) -> None:
        self._run("REPLACE INTO notes VALUES (?, ?)", note, content)

    def read(self, note: str) -> bytes | None:
        return self._content("notes", note)

    def risks(self) -> list[str]:
        self.waiting()
        return []

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _content(self, table: str, name: str) -> bytes | None:
        query = f"SELECT CAST(ifnull(content, '') AS BLOB) FROM {table} WHERE name = ?"
        return next(iter(self._run(query, name)), None)

    def _run(self, statement: str, *values: object) -> list[Any]:
        """Each is a transaction of its own."""
        try:
            self._connection = self._connection or self._connect()
            return [row[0] for row in self._connection.execute(statement, values)]
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _PASSING:
                raise Unreachable(f"{self} is locked by another process") from None
            raise ThinwireError(f"cannot use {self}: {error}{_ADVICE.get(code, '')}") from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path, _PATIENCE_SECONDS, isolation_level=None)
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise ThinwireError(f"{self._path} has format {version}; upgrade thinwire to read it")
        connection.executescript(_SETUP)
        return connection
