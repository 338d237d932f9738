"""What the fork server loads first if the workers need Numba: the part of loading a kernel that is the same for all."""

import gc

from tokenmill.tasks.memory import COLLECTION_THRESHOLD

gc.set_threshold(COLLECTION_THRESHOLD)

from numba.core.registry import cpu_target  # noqa: E402

cpu_target.target_context.refresh()
