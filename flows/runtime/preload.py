"""What the fork server loads for all the local workers. Nothing else may import this, since it acts on import."""

import gc

import pandas  # noqa: F401  (Arrow imports it as it builds its first array, so the workers had better share it)

import tokenmill.flows.runtime.waves
import tokenmill.tasks.tokenize  # noqa: F401
from tokenmill.tasks.common.memory import COLLECTION_THRESHOLD, release_free_memory

release_free_memory()
gc.set_threshold(COLLECTION_THRESHOLD)
gc.freeze()  # the collector would write to each object, and so give each worker its own copy of every page
