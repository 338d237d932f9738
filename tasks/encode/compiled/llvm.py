"""LLVM, the compiler under Numba. A process needs it to load the kernels, and not to run them."""

import ctypes
import mmap
import sys

import psutil
from numba.core.registry import cpu_target


def load_llvm() -> None:
    """Do the part of loading a kernel that is the same for all, so that processes forked from here can share it."""
    cpu_target.target_context.refresh()
    unmap_llvm()


def unmap_llvm() -> None:
    """Give back the 60 MB of LLVM's code that loading has touched. The system maps a page again if it is needed."""
    if sys.platform != "linux":
        return
    for mapping in psutil.Process().memory_maps(grouped=False):
        if "libllvmlite" in mapping.path and "w" not in mapping.perms and not (mapping.anonymous or mapping.swap):
            start = int(mapping.addr.partition("-")[0], 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)
