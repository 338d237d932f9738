"""How kernels are compiled and cached, and what Numba lacks for them: some LLVM intrinsics, and a heap in an array.

A kernel allocates nothing, raises nothing, and never indexes from the end with a negative variable.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir as llvm
from numba.core import compiler, ir, types
from numba.core.cgutils import get_or_insert_function
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonRewrites
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.encode.cache import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

# Numba widens unsigned bytes to uint64, and then turns their sum with a signed integer into a float.
i64 = cast(Callable[[Any], int], np.int64)

# 2**64 over the golden ratio. Multiplying by it spreads a key into the high bits.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
SECOND_HASH_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


I8, I32, I64 = llvm.IntType(8), llvm.IntType(32), llvm.IntType(64)
VECTOR_BYTES, CACHE_LINE_BYTES = 32, 64


@register_pass(mutates_CFG=False, analysis_only=False)
class _UnsignedIndexPass(FunctionPass):
    """Makes array indices unsigned. Numba tests each signed one for being negative, a fifth of a tight loop's time."""

    _name = "tokenmill_unsigned_indices"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for node, signature in list(state.calltypes.items()):
            is_access = isinstance(node, ir.SetItem) or getattr(node, "op", None) == "getitem"
            if is_access and isinstance(signature.args[0], types.Array):
                array, index, *value = signature.args
                parts = index if isinstance(index, types.BaseTuple) else [index]
                if all(isinstance(part, types.Integer) for part in parts):
                    index = types.UniTuple(types.uintp, len(parts)) if parts is index else types.uintp
                    del state.calltypes[node]
                    state.calltypes[node] = signature.replace(args=(array, index, *value))
        return True


class _KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_UnsignedIndexPass, NopythonRewrites)
        passes.finalize()
        return [passes]


# Without its runtime Numba counts no references, which would cost two atomic operations per array in each call.
OPTIONS = {"_nrt": False, "error_model": "numpy", "pipeline_class": _KernelCompiler, "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep the machine code on disk."""
    # Numba reads the folder as it decorates, so the caller's own kernels keep theirs.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
    try:
        return cast(F, numba.njit(function, cache=True, nogil=True, **OPTIONS))
    finally:
        numba.config.CACHE_DIR = theirs


def inline(function: F) -> F:
    """Compile a function into the kernels that call it. Python cannot call it."""
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **OPTIONS))


def kernel_callable(function: F) -> F:
    """Let kernels call a function that stays plain Python for others."""
    return cast(F, register_jitable(_nrt=False)(function))


def _define_intrinsic(result: Any, generate: Callable[..., Any]) -> Callable[[F], F]:
    """Give a declared function its body. `generate` gets a builder, each array's data and each number as an int64."""

    def typed(kinds: tuple[Any, ...]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            return generate(
                builder, *(v if k == numba.int64 else context.make_array(k)(context, builder, v).data for k, v in pairs)
            )

        return result(*(numba.int64 if isinstance(kind, numba.types.Integer) else kind for kind in kinds)), lower

    by_count = {
        1: lambda _, a: typed((a,)),
        2: lambda _, a, b: typed((a, b)),
        4: lambda _, a, b, c, d: typed((a, b, c, d)),
    }
    return lambda declared: intrinsic(by_count[declared.__code__.co_argcount])


def _emit_address(builder: Any, data: Any, at: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [at]), kind.as_pointer())


def _emit_load(builder: Any, data: Any, at: Any, kind: Any) -> Any:
    return builder.load(_emit_address(builder, data, at, kind), align=1)


def _emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = llvm.FunctionType(result, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, kind, name), values)


@_define_intrinsic(numba.uint64, lambda builder, text, at: _emit_load(builder, text, at, I64))
def load_u64(text: Bytes, at: int) -> np.uint64:
    """Eight bytes from any position, little-endian."""


def _emit_prefetch(builder: Any, data: Any, at: Any) -> None:
    for_reading, into_every_cache, as_data = I32(0), I32(3), I32(1)
    address = _emit_address(builder, data, at, I8)
    _emit_call(builder, "llvm.prefetch.p0", llvm.VoidType(), address, for_reading, into_every_cache, as_data)


@_define_intrinsic(numba.void, _emit_prefetch)
def prefetch(array: NDArray[Any], at: int) -> None:
    """Start to fetch an item, by its flat index, that a later step will need. It never faults."""


@inline
def prefetch_all(array: NDArray[Any]) -> None:
    """Fetch a table in order, which is many times as fast as to miss each of its cache lines in turn."""
    for at in range(0, array.size, CACHE_LINE_BYTES // array.itemsize):
        prefetch(array, at)


def _emit_vector_copy(builder: Any, source: Any, start: Any, target: Any, at: Any) -> None:
    kind = llvm.VectorType(I8, VECTOR_BYTES)
    builder.store(_emit_load(builder, source, start, kind), _emit_address(builder, target, at, kind), align=1)


@_define_intrinsic(numba.void, _emit_vector_copy)
def copy_vector(source: NDArray[Any], start: int, target: NDArray[Any], at: int) -> None:
    """Copy VECTOR_BYTES from one array to another, even if fewer are needed, which is quicker than to check."""


def _emit_byte_range_test(builder: Any, text: Any, at: Any, low: Any, high: Any) -> Any:
    kind = llvm.VectorType(I8, 64)

    def spread(number: Any) -> Any:
        one = builder.insert_element(kind(llvm.Undefined), builder.trunc(number, I8), I32(0))
        return builder.shuffle_vector(one, one, llvm.VectorType(I32, 64)(None))

    above = builder.sub(_emit_load(builder, text, at, kind), spread(low))
    return builder.bitcast(builder.icmp_unsigned("<=", above, spread(builder.sub(high, low))), I64)


@_define_intrinsic(numba.int64, _emit_byte_range_test)
def byte_range_mask(text: Bytes, at: int, low: int, high: int) -> int:
    """A bit for each of 64 bytes, the first lowest: whether it is from `low` through `high`."""


def _emit_minimum(builder: Any, numbers: Any, at: Any) -> Any:
    vector = _emit_load(builder, numbers, at, llvm.VectorType(I32, 64))
    return builder.sext(_emit_call(builder, "llvm.vector.reduce.smin.v64i32", I32, vector), I64)


@_define_intrinsic(numba.int64, _emit_minimum)
def min_of_64(numbers: Ints, at: int) -> int:
    """The least of the 64 int32 numbers from `at` on."""


@_define_intrinsic(numba.int64, lambda builder, bits: builder.cttz(bits, llvm.IntType(1)(0)))
def lowest_bit(bits: int) -> int:
    """The place of the lowest set bit, or 64 if there is none."""


@_define_intrinsic(numba.int64, lambda builder, bits: builder.sub(I64(63), builder.ctlz(bits, llvm.IntType(1)(0))))
def highest_bit(bits: int) -> int:
    """The place of the highest set bit, or -1 if there is none."""


@inline
def low_bit_mask(count: int) -> int:
    """A mask of the lowest `count` bits, up to 63."""
    return ~(-1 << count)


@_define_intrinsic(numba.int64, lambda builder, bits: builder.ctpop(bits))
def bit_count(bits: int) -> int:
    """The number of set bits."""


@inline
def heap_push(heap: Ints, size: int, entry: int) -> int:
    """Add an entry to a binary heap whose least is first, and return its new size."""
    at = size
    while at and heap[(at - 1) >> 1] > entry:
        heap[at], at = heap[(at - 1) >> 1], (at - 1) >> 1
    heap[at] = entry
    return size + 1


@inline
def heap_pop(heap: Ints, size: int) -> int:
    """Remove the least entry, which is `heap[0]`, and return the heap's new size."""
    size -= 1
    entry, at, child = heap[size], 0, 1
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if entry <= heap[child]:
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = entry
    return size
