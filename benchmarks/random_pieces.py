"""Random tokenizer configurations, in pieces of 16 bytes on both engines, against `tokenizers` on the whole text.

From seed 2,000 on, they have random patterns too. Each seed also gives a pattern that is compared by itself.

random_pieces.py [COUNT [FIRST_SEED]]
"""

import os
import resource
import sys
from collections import Counter
from pathlib import Path

from harness import Verdicts

sys.path.append(str(Path(__file__).parents[1] / "tests"))
os.environ.update(TOKENIZERS_PARALLELISM="false", RUST_BACKTRACE="0")

MOST_BYTES = 4 * 10**9  # the library can allocate without end on an odd configuration


def main() -> None:
    from random_tokenizers import compare_in_pieces, compare_pattern

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    count, first = [*map(int, sys.argv[1:]), *(4000, 0)[len(sys.argv) - 1 :]]
    seen = Counter[str]()
    for seed in range(first, first + count):
        outcome = compare_in_pieces(seed)
        seen.update(outcome.engines, cut=outcome.cuts > 0, wrong=bool(outcome.differences))
        of_pattern = compare_pattern(seed)
        seen.update(patterns=of_pattern is not None, wrong_patterns=bool(of_pattern))
        if (seed + 1) % 100 == 0:
            print(f"Done up to seed {seed}.", flush=True)
        for difference in outcome.differences + (of_pattern or []):
            print(difference, flush=True)
    print(f"The compiled engine covers {seen['compiled']:,}, and the sample text of {seen['cut']:,} has safe cuts.")
    with Verdicts() as verdict:
        verdict(f"{count - seen['wrong']:,} of {count:,} configurations give the reference's ids", not seen["wrong"])
        verdict(
            f"{seen['wrong_patterns']} of {seen['patterns']:,} compiled patterns differ", not seen["wrong_patterns"]
        )


if __name__ == "__main__":
    main()
