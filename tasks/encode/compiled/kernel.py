"""How kernels are compiled and cached, and the few machine operations that they share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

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


def portable(function: F) -> F:
    """Let kernels call a function that stays plain Python for others."""
    return cast(F, register_jitable(_nrt=False)(function))


def address_of(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    """For an intrinsic that takes an array and a flat index: a pointer to `kind` at that place."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())


def _load_u64(_typing: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(address_of(context, builder, signature, arguments, ir.IntType(64)), align=1)

    return numba.uint64(data, numba.int64), generate


def _prefetch(_typing: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, int32 = address_of(context, builder, signature, arguments, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        for_reading, into_every_cache, as_data = int32(0), int32(3), int32(1)
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, into_every_cache, as_data])

    return numba.void(data, numba.int64), generate


# Eight bytes from any position of a byte array, little-endian.
load_u64: Callable[[Bytes, int], np.uint64] = intrinsic(_load_u64)
# Start to fetch an item, by its flat index, that a later step will need. It never faults.
prefetch: Callable[[NDArray[Any], int], None] = intrinsic(_prefetch)
