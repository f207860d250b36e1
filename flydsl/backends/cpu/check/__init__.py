"""The checker of shared memory that ``FLYDSL_CHECK`` turns on. ``docs/debugging.md`` says what it finds.

``clocks`` tracks what happens before what, ``accesses`` holds each access against the earlier ones, ``shadow`` is
their state, and ``machine`` makes kernels call them.
"""
