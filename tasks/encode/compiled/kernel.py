"""How kernels are compiled and cached.

A kernel allocates nothing, raises nothing, and never indexes from the end with a negative variable.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import compiler, ir, types
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonRewrites
from numba.extending import register_jitable

from tokenmill.tasks.encode.cache import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

# Numba widens unsigned bytes to uint64, and then turns their sum with a signed integer into a float.
i64 = cast(Callable[[Any], int], np.int64)

# 2**64 over the golden ratio. Multiplying by it spreads a key into the high bits.
SPREAD = np.uint64(0x9E3779B97F4A7C15)
SECOND_HASH_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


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
