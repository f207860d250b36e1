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
import statistics
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import environment, fork

VERSION = 1
Json = dict[str, Any]
"""A JSON object."""

_writing = fork.Lock()  # a child would inherit the lock on the file, and keep it for as long as it lives


class _OtherVersion(ValueError):
    """The file may be sound, so it must not be replaced."""


def warn(message: str) -> None:
    from ..compiler.arguments.kinds import _user_level

    warnings.warn(message, stacklevel=_user_level())


def canonical(value: object) -> str:
    """Equal for equal JSON values only: 1, 1.0 and true differ."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _object(members: list[tuple[str, object]]) -> Json:
    """``json`` would keep the last of two members of one name, and say nothing."""
    found = dict(members)
    if len(found) < len(members):
        raise ValueError(f"an object has {statistics.mode(name for name, _ in members)!r} twice")
    return found


def _parse(path: Path, field: str) -> Json | None:
    """The document, which has an object under ``field``; or ``None`` if there is no file."""
    try:
        document = json.loads(path.read_bytes(), parse_constant=_refuse, object_pairs_hook=_object)
        canonical(document)  # 1e999 parses, but could not be written back
    except (FileNotFoundError, NotADirectoryError):
        return None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict) or type(document.get("version")) is not int:
        raise ValueError(f'it must be an object with "version": {VERSION}')
    if document["version"] != VERSION:
        raise _OtherVersion(f"its format is version {document['version']}, and this flydsl knows {VERSION}")
    if not isinstance(document.get(field), dict):
        raise ValueError(f"it has no object {field!r}")
    return document


def _checked(record: object, key: str) -> Json:
    """An entry or an artifact, which is filed under the digest ``key``."""
    if not (isinstance(record, dict) and isinstance(record.get("config"), dict)):
        raise ValueError("it has no object 'config'")
    if not isinstance(record.get("identity"), dict):
        raise ValueError("it has no object 'identity'")
    if (actual := digest(record["identity"])) != key:
        raise ValueError(f"its identity does not match its digest; if the change is meant, file it under {actual}")
    return record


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


def _keep_copy(path: Path, reason: Exception) -> None:
    """Of a file that is about to be replaced, though not all of it could be read. Someone may have edited it."""
    content = path.read_bytes()
    copy = path.with_name(f"{path.name}.{hashlib.sha256(content).hexdigest()[:8]}.bak")
    copy.write_bytes(content)
    warn(f"replacing {path}, of which {copy.name} is a copy: {reason}")


def _winners_path(name: str) -> Path:
    return environment.tuning_folder() / (re.sub(r"[^\w.-]", "_", name) + ".json")


def _sound_entries(name: str, wanted: str | None = None) -> dict[str, Json]:
    """By digest. An entry with no identity may be a later release's, and is passed over unless it is ``wanted``."""
    path, sound = _winners_path(name), {}
    try:
        entries = (_parse(path, "entries") or {}).get("entries", {})
    except (OSError, ValueError) as error:
        warn(f"ignoring the tuning results in {path}: {error}")
        return {}
    for key, entry in entries.items():
        if key == wanted or (isinstance(entry, dict) and entry.keys() & {"identity", "config"}):
            try:
                sound[key] = _checked(entry, key)
            except ValueError as error:
                warn(f"ignoring the tuning results in {path} under {key}: {error}")
    return sound


def load_entry(identity: Json) -> Json | None:
    key = digest(identity)
    return _sound_entries(identity["name"], key).get(key)


def load_entries(name: str) -> list[Json]:
    return list(_sound_entries(name).values())


def save_winner(identity: Json, config: Json, trials: Sequence[Json]) -> None:
    """Writers take turns, and each keeps all that it finds in the file. Readers need no lock."""
    path, key = _winners_path(identity["name"]), digest(identity)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _writing, open(path.with_name(f".{path.stem}.lock"), "a") as lock:
            with contextlib.suppress(OSError):  # a file system without locks can lose an entry, but not damage one
                fcntl.flock(lock, fcntl.LOCK_EX)
            document: Json = {"version": VERSION, "entries": {}}
            try:
                document = _parse(path, "entries") or document
                if key in document["entries"]:
                    _checked(document["entries"][key], key)
            except _OtherVersion:
                raise
            except ValueError as error:
                _keep_copy(path, error)
            document["entries"][key] = {"identity": identity, "config": config, "trials": trials}
            _replace(path, document)
    except (OSError, ValueError) as error:
        warn(f"the tuning result is not saved in {path}: {error}")


def artifact_path(identity: Json) -> Path | None:
    folder = environment.artifact_folder()
    return folder / f"{identity['name']}-{digest(identity)}.json" if folder and identity["name"] else None


def load_artifact(identity: Json) -> Json | None:
    path = artifact_path(identity)
    try:
        document = _parse(path, "config") if path else None
        return document and _checked(document, digest(identity))["config"]
    except (OSError, ValueError) as error:
        warn(f"ignoring the tuning artifact {path}: {error}")
        return None


def save_artifact(identity: Json, config: Json) -> None:
    if path := artifact_path(identity):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                if document := _parse(path, "config"):
                    _checked(document, digest(identity))
            except ValueError as error:
                _keep_copy(path, error)
            _replace(path, {"version": VERSION, "identity": identity, "config": config})
        except OSError as error:
            warn(f"the tuning artifact {path} is not saved: {error}")
