"""Libraries written in the language itself: ``coop`` and ``random``, which are also ``fx.coop`` and ``fx.random``."""
