"""The checker that ``FLYDSL_CHECK`` turns on. ``docs/debugging.md`` says what it finds.

``clocks``, ``barriers`` and ``atomics`` track what happens before what. ``accesses`` holds each access to memory
against the earlier ones, which ``pages`` keeps, and ``registers`` does the like for a thread's own tensors. ``shadow``
is their state, ``machine`` makes kernels call them, and ``launch`` is Python's side.
"""
