"""The `shuffle` flow: spread the rows by a random key, and sort each pile."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from tokenmill.flows.call import Call, Summary
from tokenmill.flows.derive import Derivation, derivation_of
from tokenmill.flows.exchange import piles_of
from tokenmill.flows.resume import Done, run_missing
from tokenmill.tasks.derive.job import DeriveJob
from tokenmill.tasks.derive.shuffle import PILE_COST, respread_rows, sort_pile, spread_rows
from tokenmill.tasks.room import WORKING_BYTES
from tokenmill.tasks.settings import ShuffleSettings
from tokenmill.tasks.store.manifest import listed
from tokenmill.tasks.store.receipts import Receipt
from tokenmill.tasks.store.shelves import DiskList
from tokenmill.tasks.store.stored import ShardEntry


def run(call: Call) -> Summary:
    plan = derivation_of(call, held_bytes=partial(_held_bytes, call.settings.run.partition_size))
    seed = call.settings[ShuffleSettings].seed
    if call.settings.run.dry_run:
        return plan.dry_summary()
    job = plan.job(seed)
    key = job.key([job.key_of(stretch) for stretch in plan.stretches()])
    call.claim(plan.ledger)
    plan.begin("Spreading")
    return plan.finish_dataset(_finished_before(plan, key) or _shuffle(plan, job, seed), plan.source.schema, key=key)


def _held_bytes(partition_size: int, shards: Sequence[ShardEntry]) -> int:
    pile_bytes = min(partition_size, sum(size for shard in shards for _, size in shard["row_groups"]))
    return max(int(pile_bytes * PILE_COST) - WORKING_BYTES, 0)


def _finished_before(plan: Derivation, key: str) -> Done | None:
    """A complete shuffle has dropped its spreads, so it is known by its manifest."""
    old = plan.ledger.manifest
    if not old or old["key"] != key:
        return None
    receipts = DiskList[Receipt](plan.call.shelves)
    for receipt in map(plan.ledger.reusable, listed(plan.ledger.folder, "receipts")):
        if not receipt:
            return None
        receipts.append(receipt)
    return Done(receipts, len(receipts))


def _shuffle(plan: Derivation, job: DeriveJob, seed: int) -> Done:
    call, ledger = plan.call, plan.ledger
    starts = accumulate((shard["rows"] for shard in plan.shards), initial=0)
    stretches = (replace(stretch, first_row=start) for stretch, start in zip(plan.stretches(), starts, strict=False))
    spread = run_missing(call, ledger, "spread", partial(spread_rows, job, seed), job.key_of, stretches)
    spreads = [part for receipt in spread.receipts for part in receipt["parts"]]
    piles = piles_of(call, ledger, spreads, job.partition_size, partial(respread_rows, job))
    call.progress.begin("Shuffling", sum(pile.size for pile in piles))
    return run_missing(call, ledger, "shuffle", partial(sort_pile, job), lambda pile: job.key(pile.key), piles)
