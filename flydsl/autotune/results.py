"""The saved winners, for a library that runs searches of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import environment


class SavedResults:
    """The winners under one name on one device, in the files and the format that :func:`~flydsl.autotune` uses.

    Keys, configs and trials are JSON objects that mean what the caller likes. A winner outlives changes to the source
    and to the compiler. No trouble with a file is more than a warning.

    Args:
        device: a ``torch.device``, or a name such as ``"cpu"`` or ``"cuda:1"``.
    """

    def __init__(self, name: str, device: Any) -> None:
        from ..runtime.device import ordinal

        self._name, self._device = name, ordinal(device)

    def _identity(self, key: dict[str, Any]) -> dict[str, Any]:
        from .identity import lasting_identity

        return lasting_identity(self._name, key, self._device)

    def load(self, key: dict[str, Any]) -> dict[str, Any] | None:
        """The entry for ``key``, which has a ``"config"`` and ``"trials"``; or ``None``."""
        from .store import load_entry

        return load_entry(self._identity(key))

    def save(self, key: dict[str, Any], config: dict[str, Any], trials: Sequence[dict[str, Any]]) -> None:
        """Replace the entry for ``key``."""
        from .store import save_winner

        save_winner(self._identity(key), config, trials)

    def entries(self) -> list[dict[str, Any]]:
        """Every entry under this name, those of other devices too. Each has its ``"identity"``."""
        from .store import load_entries

        return load_entries(self._name)

    def can_time(self) -> bool:
        """False while a graph is being captured on the device's current stream, and where launching is off."""
        from .devices import open_device

        return not (environment.compile_only() or open_device(self._device).is_capturing())
