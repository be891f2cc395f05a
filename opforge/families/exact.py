"""NumPy twins of common/numeric.cuh, for references that are right to the last bit."""

import ctypes
import ctypes.util
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

# Small enough that the many temporaries stay in the processor's cache.
_CHUNK = 1 << 15
_READ_THREE_WRITE_ONE: Any = [["readonly"]] * 3 + [["writeonly"]]


def multiply(a: Any, b: np.ndarray) -> np.ndarray:
    if b.dtype.kind != "c":
        return a * b
    return _complex(multiply_add(a.real, b.real, -a.imag * b.imag), multiply_add(a.real, b.imag, a.imag * b.real))


def multiply_add(a: Any, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """a * b + c, rounded once. All three have one type; b and c have one shape."""
    if b.size > _CHUNK:
        result = np.empty(b.shape, b.dtype)
        with np.nditer(
            [a, b, c, result], ["external_loop", "buffered"], _READ_THREE_WRITE_ONE, buffersize=_CHUNK
        ) as chunks:
            for *terms, out in chunks:
                out[...] = multiply_add(*terms)
        return result
    if b.dtype.kind == "c":
        return _complex(
            multiply_add(a.real, b.real, multiply_add(-a.imag, b.imag, c.real)),
            multiply_add(a.real, b.imag, multiply_add(a.imag, b.real, c.imag)),
        )
    if b.dtype.kind == "i" or ((abs(a) == 1) | (a == 0)).all():
        return a * b + c
    if b.dtype == np.float64:
        return _multiply_add_doubles(np.broadcast_to(a, b.shape), b, c)
    # The product is exact in a double, and a sum rounded to odd can be rounded again without harm.
    return _add_to_odd(np.float64(a) * b.astype(np.float64), c.astype(np.float64)).astype(b.dtype)


def _complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    result = real.astype(np.result_type(real, np.complex64))
    result.imag = imag
    return result


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def _add_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total, error = _two_sum(a, b)
    moves = (error != 0) & np.isfinite(total) & (total.view(np.int64) & 1 == 0)
    step = np.where(np.signbit(error) == np.signbit(total), 1, -1)
    return (total.view(np.int64) + moves * step).view(np.float64)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _multiply_add_doubles(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Dekker's exact product, then a three-term sum through rounding to odd (Boldo and Melquiond)."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(c, product)
    result = total + _add_to_odd(total_error, product_error)
    # That method needs room on both sides of the exponent range; the C library does the rest, one by one.
    extreme = ~(np.isfinite(result) & (abs(product) > 1e-250))
    result[extreme] = [_c_fma()(*terms) for terms in zip(a[extreme], b[extreme], c[extreme], strict=True)]
    return result


@cache
def _c_fma() -> Callable[..., float]:
    return ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL(ctypes.util.find_library("m"))))
