"""Choosing the config of a prebuilt kernel: a saved winner, else a heuristic; or on request, by timing."""

from ._choice import autotuning

__all__ = ["autotuning"]
