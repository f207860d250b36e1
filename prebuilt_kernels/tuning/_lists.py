"""The short lists of a quick search. ``lists/<architecture>.json`` holds those that were measured."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from flydsl.runtime.device import DeviceProperties

from ._task import Task, fields

FOLDER = Path(__file__).parent / "lists"
MOST, _UNMEASURED, _SHARE = 12, 6, 8


@functools.cache
def _lists(arch: str) -> dict[str, Any]:
    path = FOLDER / f"{arch}.json"
    return json.loads(path.read_text())["lists"] if path.exists() else {}


def measured(task: Task, device: DeviceProperties) -> dict[str, Any] | None:
    return _lists(device.target.arch).get(task.operation, {}).get(task.kind)


def short_list(task: Task, device: DeviceProperties, candidates: list[Any]) -> list[Any]:
    """The favourites and the candidates on the measured list, topped up to an eighth with the most promising."""
    if not (found := measured(task, device)):
        return candidates[:_UNMEASURED]
    listed = dict.fromkeys(candidates[: task.favourites])
    listed |= dict.fromkeys(config for config in candidates if fields(config) in found["configs"])
    return list(listed | dict.fromkeys(candidates))[: min(MOST, max(len(listed), len(candidates) // _SHARE))]


def provenance(task: Task, device: DeviceProperties) -> str:
    found = measured(task, device)
    return f"measured on {' and '.join(found['devices'])}" if found else "unmeasured"
