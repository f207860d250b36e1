"""Philox 4x32 (Salmon, Moraes, Dror and Shaw, 2011), in operations that every target has."""

import math

from ... import expr as fx
from ...expr.numeric import Integer, Numeric
from ...expr.vector import Vector

__all__ = ["rand", "rand4x", "randint", "randint4x", "randn", "randn4x"]

_Traced = Numeric | Vector
_Integers = int | Integer | Vector

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_TO_UNIT = 4.6566127342e-10  # just under 2^-31, so that the largest word stays below 1
_LEAST_UNIFORM = 1e-7  # keeps the logarithm finite


def _integer(x: _Integers, what: str) -> _Traced:
    value = fx.as_numeric(x)
    if not value.dtype.is_integer or value.dtype.width > 64:
        raise TypeError(f"the {what} is an integer of at most 64 bits, got {x!r}")
    return value


def _halves(x: _Traced) -> tuple[_Traced, _Traced]:
    x = x.to(fx.Uint64)
    return x.to(fx.Uint32), (x >> fx.Uint64(32)).to(fx.Uint32)


def randint4x(seed: _Integers, offset: _Integers, n_rounds: int = 10) -> tuple[_Traced, _Traced, _Traced, _Traced]:
    """Four random ``Uint32`` words from Philox 4x32, a generator with no state.

    Args:
        seed: the key, of up to 64 bits.
        offset: the counter. Give each element its own. Either of the two may be a vector, and static ones give static
            words.
        n_rounds: the rounds of Philox.

    Returns:
        A tuple of four scalars, or of four vectors if ``seed`` or ``offset`` is one.

    Raises:
        ValueError: if ``n_rounds`` is not a positive Python int.
        TypeError: if ``seed`` or ``offset`` is not an integer of at most 64 bits.

    Example:
        >>> [hex(word) for word in fx.random.randint4x(0, 0)]
        ['0x6627e8d5', '0xe169c58d', '0xbc57ac4c', '0x9b00dbd8']
    """
    if type(n_rounds) is not int or n_rounds < 1:
        raise ValueError(f"n_rounds is a positive Python int, got {n_rounds!r}")
    counter = _integer(offset, "offset")
    k0, k1 = _halves(_integer(seed, "seed"))
    c0, c1 = _halves(counter if counter.dtype.width > 32 else counter.to(fx.Uint32))
    c2: _Traced = fx.Uint32(0)
    c3 = c2
    for _ in range(n_rounds):
        low0, high0 = _halves(c0.to(fx.Uint64) * fx.Uint64(_MULTIPLIERS[0]))
        low2, high2 = _halves(c2.to(fx.Uint64) * fx.Uint64(_MULTIPLIERS[1]))
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = k0 + fx.Uint32(_KEY_STEPS[0]), k1 + fx.Uint32(_KEY_STEPS[1])
    return c0, c1, c2, c3


def _uniform(word: _Traced) -> _Traced:
    signed = word.to(fx.Int32)
    return (signed ^ signed >> 31).to(fx.Float32) * _TO_UNIT


def _normals(u1: _Traced, u2: _Traced) -> tuple[_Traced, _Traced]:
    """The Box-Muller transform."""
    radius, angle = fx.sqrt(-2.0 * fx.log(fx.max(u1, _LEAST_UNIFORM))), math.tau * u2
    return radius * fx.cos(angle), radius * fx.sin(angle)


def rand4x(seed: _Integers, offset: _Integers, n_rounds: int = 10) -> tuple[_Traced, ...]:
    """Four ``Float32`` values, uniform in [0, 1).

    ``seed``, ``offset``, ``n_rounds`` and the errors are as for :func:`randint4x`.
    """
    return tuple(map(_uniform, randint4x(seed, offset, n_rounds)))


def randn4x(seed: _Integers, offset: _Integers, n_rounds: int = 10) -> tuple[_Traced, ...]:
    """Four ``Float32`` values from the standard normal distribution.

    ``seed``, ``offset``, ``n_rounds`` and the errors are as for :func:`randint4x`.
    """
    u = rand4x(seed, offset, n_rounds)
    return *_normals(u[0], u[1]), *_normals(u[2], u[3])


def randint(seed: _Integers, offset: _Integers, n_rounds: int = 10) -> _Traced:
    """A random ``Uint32``: the first value of :func:`randint4x`.

    ``seed``, ``offset``, ``n_rounds`` and the errors are as for :func:`randint4x`.
    """
    return randint4x(seed, offset, n_rounds)[0]


def rand(seed: _Integers, offset: _Integers, n_rounds: int = 10) -> _Traced:
    """A ``Float32`` that is uniform in [0, 1): the first value of :func:`rand4x`.

    ``seed``, ``offset``, ``n_rounds`` and the errors are as for :func:`randint4x`.

    Returns:
        A scalar, or a vector if ``seed`` or ``offset`` is one.

    Example:
        >>> @flyc.kernel
        ... def dropout_kernel(x, seed):
        ...     i = fx.thread_idx.x
        ...     x[i] = fx.where(fx.random.rand(seed, i) < 0.5, 0, 2 * x[i])
        >>> @flyc.jit
        ... def dropout(x, seed):
        ...     dropout_kernel(x, seed).launch(block=8)
        >>> dropout(x := torch.ones(8), 42)
        >>> x
        tensor([2., 0., 0., 2., 2., 2., 0., 2.])
    """
    return rand4x(seed, offset, n_rounds)[0]


def randn(seed: _Integers, offset: _Integers, n_rounds: int = 10) -> _Traced:
    """A ``Float32`` from the standard normal distribution: the first value of :func:`randn4x`.

    ``seed``, ``offset``, ``n_rounds`` and the errors are as for :func:`randint4x`.
    """
    return randn4x(seed, offset, n_rounds)[0]
