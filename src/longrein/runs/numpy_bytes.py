"""Repairs the episodes in which numpy's scalars lie as their raw bytes, as longrein 0.1.0 stored them."""

import sqlite3

import numpy as np

_REPAIRS = {
    "task": "CASE TYPEOF(task) WHEN 'blob' THEN CAST(from_numpy(task) AS TEXT) ELSE task END",
    "passed": "CASE TYPEOF(passed) WHEN 'blob' THEN from_numpy(passed) ELSE passed END NOT IN (0, '')",
    "reward": "CASE TYPEOF(reward) WHEN 'blob' THEN CAST(from_numpy(reward) AS REAL) ELSE reward END",
}


def repair(connection: sqlite3.Connection, *, in_place: bool) -> None:
    """A job that holds the run repairs the table, and marks the file. A reader gets a view, and writes nothing."""
    if connection.execute("PRAGMA user_version").fetchone()[0]:
        return
    connection.create_function("from_numpy", 1, _from_numpy, deterministic=True)
    if in_place:
        changes = ", ".join(f"{name} = {repaired}" for name, repaired in _REPAIRS.items())
        wrong = " OR ".join(f"{name} IS NOT ({repaired})" for name, repaired in _REPAIRS.items())
        connection.executescript(f"UPDATE episodes SET {changes} WHERE {wrong}; PRAGMA user_version = 1")
    elif names := [column[1] for column in connection.execute("PRAGMA table_info(episodes)")]:
        columns = ", ".join(f"{_REPAIRS.get(name, name)} AS {name}" for name in names)
        connection.execute(f"CREATE TEMP VIEW episodes AS SELECT {columns} FROM main.episodes")


def _from_numpy(data: bytes) -> float | None:
    """The bytes do not name their type. Those of a small integer, read as a float, are subnormal or NaN."""
    if len(data) in (2, 4, 8):
        number = np.frombuffer(data, f"<f{len(data)}")[0]
        if np.isfinite(number) and (abs(number) >= np.finfo(number.dtype).tiny or (number == 0 and any(data))):
            return float(number)
    return int.from_bytes(data, "little", signed=True) if len(data) <= 8 else None
