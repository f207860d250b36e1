"""The saved winners, for a library that runs searches of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .. import environment
from .search import C, Search
from .store import Json, load_entries, load_entry, save_winner

if TYPE_CHECKING:
    import torch


class SavedResults:
    """The winners under one name on one device, in the files and the format that :func:`~flydsl.autotune` uses.

    Keys, configs and trials are JSON objects that mean what the caller likes. A winner outlives changes to the source
    and to the compiler. No trouble with a file is more than a warning.

    Args:
        name: that of the kernel or the operation whose winners these are.
        device: a ``torch.device``, or a name such as ``"cpu"`` or ``"cuda:1"``.
    """

    def __init__(self, name: str, device: torch.device | str) -> None:
        from ..runtime.device import ordinal

        self._name, self._device = name, ordinal(device)

    def _identity(self, key: Json) -> Json:
        from .identity import lasting_identity

        return lasting_identity(self._name, key, self._device)

    def search(self, key: Json, configs: Callable[[], Sequence[C]], encode: Callable[[C], Json]) -> Search[C]:
        """The :class:`Search` for ``key``, with the trials and the winner that are saved.

        Args:
            configs: lists all that may win, which are hashable and not ``None``. It is called only if they are needed.
            encode: gives a config as it is saved.

        Returns:
            A new :class:`Search`, which saves its winner here.
        """
        search = Search(self._identity(key), configs, encode)
        search._load()
        return search

    def load(self, key: Json) -> Json | None:
        """The entry for ``key``, which has a ``"config"`` and ``"trials"``; or ``None``."""
        return load_entry(self._identity(key))

    def save(self, key: Json, config: Json, trials: Sequence[Json]) -> None:
        """Replace the entry for ``key`` by the winning ``config``, and the ``trials`` that chose it."""
        save_winner(self._identity(key), config, trials)

    def entries(self) -> list[Json]:
        """Every entry under this name, those of other devices too. Each has its ``"identity"``."""
        return load_entries(self._name)

    def can_time(self) -> bool:
        """False while a graph is being captured on the device's current stream, and where launching is off."""
        from .devices import open_device

        return not (environment.compile_only() or open_device(self._device).is_capturing())
