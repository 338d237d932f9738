"""Open a flow's input, and size the pool for it."""

from tokenmill.flows.runtime.budget import memory_needs
from tokenmill.flows.runtime.collections import open_collection
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.tasks.pipeline.source import Source, is_dask_collection, open_source
from tokenmill.tasks.settings import Settings


def open_input(context: FlowContext, settings: Settings) -> Source:
    """The flow's input as a source, whichever kind it is."""
    if is_dask_collection(context.source):
        return open_collection(context.source, settings)
    return open_source(context.source, settings, context.output)


def size_pool_for(context: FlowContext, source: Source, *, tokenizer_bytes: int, compiled: bool) -> None:
    """Tell the pool what its workers will hold and run. Raises InputError if the ceiling is too small for that."""
    names = source.spec.function_names
    user_code = [f"the function {name}" for name in names]
    if source.bag is not None:
        user_code.append("each partition of the collection")
    needs = memory_needs(
        reference_bytes=tokenizer_bytes,
        compiled=compiled,
        remote=source.is_remote or context.output.is_remote,
        files=len(source.files),
        user_code=bool(user_code),
        collection=source.bag is not None,
    )
    context.pool.size_for(needs)
    context.pool.user_code = " and ".join(user_code)
    context.pool.spares_results = source.bag is not None
