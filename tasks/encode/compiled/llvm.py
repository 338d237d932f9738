"""LLVM, the compiler under Numba. A process needs it to load the kernels, and not to run them."""

from numba.core.registry import cpu_target

from tokenmill.tasks.system import LLVM, unmap_code


def load_llvm() -> None:
    """Do the part of loading a kernel that is the same for all, so that processes forked from here can share it."""
    cpu_target.target_context.refresh()
    unmap_code(LLVM)
