"""How kernels are compiled and cached, and the few machine operations that they share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tokenmill.tasks.arrays import Bytes
from tokenmill.tasks.encode.cache import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

# Numba widens unsigned bytes to uint64, and then turns their sum with a signed integer into a float.
i64 = cast(Callable[[Any], int], np.int64)

# 2**64 over the golden ratio. Multiplying by it spreads a key into the high bits.
SPREAD = np.uint64(0x9E3779B97F4A7C15)


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep the machine code on disk."""
    # Numba reads the folder as it decorates, so the caller's own kernels keep theirs.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
    try:
        # Without its runtime Numba counts no references, which costs two atomic operations an array a call.
        return cast(F, numba.njit(function, cache=True, nogil=True, _nrt=False))
    finally:
        numba.config.CACHE_DIR = theirs


def inline(function: F) -> F:
    """Compile a function into the kernels that call it."""
    return cast(F, numba.njit(function, forceinline=True, _nrt=False))


def _load_u64(_typing: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, [arguments[1]])
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(data, numba.int64), generate


# Eight bytes from any position of a byte array, little-endian.
load_u64: Callable[[Bytes, int], np.uint64] = intrinsic(_load_u64)


@inline
def read_char(text: Bytes, at: int) -> tuple[int, int]:
    """The code point at a position of valid UTF-8, and the position after it."""
    first = i64(text[at])
    if first < 0x80:
        return first, at + 1
    second = i64(text[at + 1]) & 0x3F
    if first < 0xE0:
        return (first & 0x1F) << 6 | second, at + 2
    third = i64(text[at + 2]) & 0x3F
    if first < 0xF0:
        return (first & 0x0F) << 12 | second << 6 | third, at + 3
    return (first & 0x07) << 18 | second << 12 | third << 6 | i64(text[at + 3]) & 0x3F, at + 4


@inline
def char_before(text: Bytes, at: int) -> int:
    """Where the character that ends at `at` starts."""
    at -= 1
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at
