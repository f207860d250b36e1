"""Generating the short lists from the timings of full searches."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import LinearConstraint, milp

from flydsl.compiler import GPUTarget
from flydsl.runtime.device import DeviceProperties

from ._task import Task, fields

SLACK = 0.03
Json = dict[str, Any]


def cover(problems: Sequence[Mapping[str, float]]) -> list[str]:
    """A smallest set of configs that has, for each problem, one within ``SLACK`` of its best time.

    Of several such sets, it is the one whose configs are closest to the best, over all the problems.
    """
    configs = sorted({config for times in problems for config in times})
    speeds = np.array([[min(times.values()) / times.get(config, np.inf) for config in configs] for times in problems])
    costs = 1 - speeds.mean(axis=0) / (len(configs) + 1)
    enough = LinearConstraint(speeds * (1 + SLACK) >= 1, lb=1)
    chosen = milp(costs, constraints=enough, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0}).x
    return [config for config, wanted in zip(configs, chosen, strict=True) if wanted > 0.5]


def make_lists(searches: Iterable[tuple[Task, Json]]) -> dict[str, Json]:
    """For each architecture, the document of its lists. Only full searches on GPUs count."""
    groups = collections.defaultdict(list)
    for task, entry in searches:
        backend, device = entry["identity"]["backend"], entry["identity"]["device"]
        if backend == "cpu":
            continue
        candidates = task.candidates(DeviceProperties(GPUTarget(backend, device["arch"]), device["compute_units"]))
        trials = {_text(trial["config"]): trial.get("ms") for trial in entry["trials"]}
        names = [_text(fields(config)) for config in candidates]
        if trials.keys() >= set(names[1:]):  # the first is the default, which may have changed since
            times = {name: ms for name, ms in trials.items() if ms and name in names}
            groups[device["arch"], task.operation, task.kind].append((device["name"], times))
    documents: dict[str, Json] = collections.defaultdict(lambda: {"version": 1, "lists": {}})
    for (arch, operation, kind), problems in sorted(groups.items()):
        documents[arch]["lists"].setdefault(operation, {})[kind] = {
            "devices": sorted({name for name, _ in problems}),
            "problems": len(problems),
            "configs": [json.loads(config) for config in cover([times for _, times in problems])],
        }
    return dict(documents)


def _text(config: Json) -> str:
    return json.dumps(config, sort_keys=True)
