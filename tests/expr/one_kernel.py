"""Launching a function as a kernel, for tests that have no host code of their own."""

import flydsl.compiler as flyc


def launch(*arguments, grid=1, block=1):
    """A decorator that runs the function below it at once."""

    def run(function):
        kernel = flyc.kernel(function)

        @flyc.jit
        def host(a, b=0, c=0, d=0):
            kernel(*(a, b, c, d)[: len(arguments)]).launch(grid=grid, block=block)

        host(*arguments)

    return run
