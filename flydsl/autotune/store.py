"""Results on disk. ``docs/tuning.md`` defines both formats, which later versions must go on reading.

An *identity* says what was tuned and where, and a *config* what won. Both are JSON objects whose meaning is the
caller's business. No trouble with a file is more than a warning.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import environment
from ..compiler.arguments import _user_level

VERSION = 1
Json = dict[str, Any]


class _OtherVersion(ValueError):
    """The file may be sound, so it must not be replaced."""


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_user_level())


def canonical(value: Any) -> str:
    """Equal for equal JSON values only: 1, 1.0 and true differ."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _parse(path: Path, field: str) -> Json | None:
    """The document, which has an object under ``field``; or ``None`` if there is no file."""
    try:
        document = json.loads(path.read_bytes(), parse_constant=_refuse)
        canonical(document)  # 1e999 parses, but could not be written back
    except (FileNotFoundError, NotADirectoryError):
        return None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict) or type(document.get("version")) is not int:
        raise ValueError("it has no version")
    if document["version"] != VERSION:
        raise _OtherVersion(f"its format is version {document['version']}, and this flydsl knows {VERSION}")
    if not isinstance(document.get(field), dict):
        raise ValueError(f"it has no object {field!r}")
    return document


def _config(record: Any, identity: Json) -> Json | None:
    if record is None:
        return None
    if not (isinstance(record, dict) and isinstance(record.get("config"), dict)):
        raise ValueError("the entry has no config")
    if digest(record.get("identity")) != digest(identity):
        raise ValueError("its identity does not match its digest")
    return record["config"]


def _replace(path: Path, document: Json) -> None:
    """A reader sees the old file or the new one, even after a crash."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "x", encoding="ascii") as file:
            file.write(json.dumps(document, indent=1, sort_keys=True, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _winners_path(name: str) -> Path:
    return environment.tuning_folder() / (re.sub(r"[^\w.-]", "_", name) + ".json")


def load_entry(identity: Json) -> Json | None:
    path = _winners_path(identity["name"])
    try:
        document = _parse(path, "entries")
        entry = document and document["entries"].get(digest(identity))
        return None if _config(entry, identity) is None else entry
    except (OSError, ValueError) as error:
        warn(f"ignoring the tuning results in {path}: {error}")
        return None


def load_winner(identity: Json) -> Json | None:
    entry = load_entry(identity)
    return entry and entry["config"]


def load_entries(name: str) -> list[Json]:
    path = _winners_path(name)
    try:
        entries = (_parse(path, "entries") or {}).get("entries", {})
    except (OSError, ValueError) as error:
        warn(f"ignoring the tuning results in {path}: {error}")
        return []
    return [entry for key, entry in entries.items() if isinstance(entry, dict) and digest(entry.get("identity")) == key]


def save_winner(identity: Json, config: Json, trials: Sequence[Json]) -> None:
    """Writers take turns, and each keeps all that it finds in the file. Readers need no lock."""
    path = _winners_path(identity["name"])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name(f".{path.stem}.lock"), "a") as lock:
            with contextlib.suppress(OSError):  # a file system without locks can lose an entry, but not damage one
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                document = _parse(path, "entries")
            except _OtherVersion:
                raise
            except ValueError:
                document = None
            document = document or {"version": VERSION, "entries": {}}
            document["entries"][digest(identity)] = {"identity": identity, "config": config, "trials": trials}
            _replace(path, document)
    except (OSError, ValueError) as error:
        warn(f"the tuning result is not saved in {path}: {error}")


def artifact_path(identity: Json) -> Path | None:
    folder = environment.artifact_folder()
    return folder / f"{identity['name']}-{digest(identity)}.json" if folder and identity["name"] else None


def load_artifact(identity: Json) -> Json | None:
    path = artifact_path(identity)
    try:
        return _config(path and _parse(path, "config"), identity)
    except (OSError, ValueError) as error:
        warn(f"ignoring the tuning artifact {path}: {error}")
        return None


def save_artifact(identity: Json, config: Json) -> None:
    if path := artifact_path(identity):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(path, {"version": VERSION, "identity": identity, "config": config})
        except OSError as error:
            warn(f"the tuning artifact {path} is not saved: {error}")
