"""Give back the code of libraries that a process has loaded and will hardly run again."""

import ctypes
import mmap
import sys

import psutil

LLVM = ("libllvmlite",)  # 60 MB, which Numba needs to load the kernels and not to run them
# 20 MB, which pyarrow loads with its Parquet module. We open URLs with fsspec.
ARROW_CLOUD = ("libarrow_azure", "libarrow_gcs", "libarrow_s3", "libarrow_substrait")


def unmap_code(libraries: tuple[str, ...]) -> None:
    """Drop the unchanged pages of these libraries from this process. The system maps one again if it is needed."""
    if sys.platform != "linux":
        return
    for mapping in psutil.Process().memory_maps(grouped=False):
        is_unchanged = "w" not in mapping.perms and not (mapping.anonymous or mapping.swap)
        if is_unchanged and any(name in mapping.path for name in libraries):
            start = int(mapping.addr.partition("-")[0], 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)
