"""The data folder: records in SQLite, and contents in one file each."""

import sqlite3
from collections import Counter
from pathlib import Path

import msgspec

from router.frontends.batch.api.objects import LONGEST_LIFE, UNFINISHED, Batch, File, now
from router.protocol.errors import ApiError

FORMAT = 1
SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS records (
    position INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, kind TEXT, json TEXT
);
CREATE INDEX IF NOT EXISTS by_tenant ON records (tenant, kind);
PRAGMA user_version = {FORMAT};
"""
SAVE = """
INSERT INTO records (id, tenant, kind, json) VALUES (?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET json = excluded.json
"""

STORAGE_ERRORS = (OSError, sqlite3.OperationalError)
"""What a disk raises that is full, or away."""
STORAGE_RETRY = 2.0


class Store:
    def __init__(self, folder: Path, quota: int) -> None:
        self._contents, self._quota = folder / "files", quota
        self.arriving = Counter[str]()  # Each tenant's bytes in uploads that have not ended.
        database = folder / "state.sqlite"
        database.touch(0o600)
        self._db = sqlite3.connect(database)
        if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            self.close()
            raise ValueError(
                f"{folder} has format version {found}, and this prefixgate reads up to {FORMAT}: "
                "upgrade it, or set another batch.folder"
            )
        self._db.executescript(SCHEMA)
        self._contents.mkdir(0o700, exist_ok=True)
        self._remove_strays()

    def close(self) -> None:
        self._db.close()

    def path(self, file_id: str) -> Path:
        return self._contents / file_id

    def save(self, tenant: str, *records: File | Batch) -> None:
        """All of them or none."""
        rows = [(r.id, tenant, type(r).__name__, msgspec.json.encode(r).decode()) for r in records]
        with self._db:
            self._db.executemany(SAVE, rows)

    def get[Record: (File, Batch)](self, kind: type[Record], tenant: str, id: str) -> Record:
        for _, record in self._select(kind, "tenant = ? AND id = ?", tenant, id):
            return record
        raise ApiError(404, f"There is no {kind.__name__.lower()} {id[:100]!r}.", code="not_found")

    def page[Record: (File, Batch)](
        self,
        kind: type[Record],
        tenant: str,
        after: str | None,
        limit: int,
        ascending: bool,
        purpose: str | None,
    ) -> list[Record]:
        beyond, order = (">", "ASC") if ascending else ("<", "DESC")
        clause = f"""
            tenant = ? AND (? IS NULL OR json_extract(json, '$.purpose') = ?)
            AND (? IS NULL OR position {beyond} (SELECT position FROM records WHERE id = ?))
            ORDER BY position {order} LIMIT ?
        """
        rows = self._select(kind, clause, tenant, purpose, purpose, after, after, limit)
        return [record for _, record in rows]

    def unfinished(self) -> list[tuple[str, Batch]]:
        clause = f"json_extract(json, '$.status') IN {UNFINISHED} ORDER BY position"
        return self._select(Batch, clause)

    def expired(self) -> list[File]:
        rows = self._select(File, "json_extract(json, '$.expires_at') <= ?", now())
        return [file for _, file in rows]

    def delete(self, file: File) -> None:
        """Its place stays for a while, since a client may be listing the files after it."""
        self.path(file.id).unlink(
            missing_ok=True
        )  # First, as a full disk has no room for the rest.
        mark = "UPDATE records SET kind = 'Deleted', json = json_object('deleted_at', ?)"
        with self._db:
            self._db.execute(f"{mark} WHERE id = ?", (now(), file.id))

    def forget_history(self) -> None:
        ends = ("deleted", "completed", "failed", "expired", "cancelled")
        ended = ", ".join(f"json_extract(json, '$.{end}_at')" for end in ends)
        with self._db:
            query = f"DELETE FROM records WHERE coalesce({ended}) < ?"
            self._db.execute(query, (now() - LONGEST_LIFE,))

    def check_room(self, tenant: str) -> None:
        query = "SELECT total(json_extract(json, '$.bytes')) FROM records WHERE tenant = ?"
        stored = self._db.execute(f"{query} AND kind = 'File'", (tenant,)).fetchone()[0]
        if stored + self.arriving[tenant] > self._quota:
            message = f"Your files would pass the quota of {self._quota} bytes: delete some."
            raise ApiError(400, message, code="storage_quota_exceeded")

    def _select[Record: (File, Batch)](
        self, kind: type[Record], clause: str, *values: object
    ) -> list[tuple[str, Record]]:
        query = f"SELECT tenant, json FROM records WHERE kind = ? AND {clause}"
        rows = self._db.execute(query, (kind.__name__, *values))
        return [(tenant, msgspec.json.decode(text, type=kind)) for tenant, text in rows]

    def _remove_strays(self) -> None:
        """A crash can leave half an upload behind."""
        known = {file.id for _, file in self._select(File, "TRUE")}
        for _, batch in self.unfinished():
            known |= {batch.result_file_id("output"), batch.result_file_id("error")}
        for path in self._contents.glob("file-*"):
            if path.name not in known:
                path.unlink()
