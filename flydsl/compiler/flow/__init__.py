"""Python's control flow, made to work on run-time values.

A function's source is rewritten in two passes. ``jumps`` turns ``break``, ``continue`` and ``return`` into flags, and
every loop into a ``for``. ``rewrite`` then hands each ``if`` and ``for`` to an object of ``regions``, which decides by
the *value* of the condition whether Python runs the statement or it is traced. The statements stay where they were, in
the same frame, so closures, line numbers and debuggers see the function as it was written.
"""

from .source import Rewritable

__all__ = ["Rewritable"]
