"""Every family on one core, beside `tokenizers` 0.23.

family_speeds.py [FAMILY...]
"""

import sys

from encoders import CORPORA, OURS, REFERENCE, run
from harness import Verdicts
from tokenizer_files import FAMILIES


def main(families: list[str]) -> None:
    with Verdicts() as verdict:
        for family in families:
            for name in CORPORA:
                ours, theirs = (run(encoder, family, name) for encoder in (OURS, REFERENCE))
                ratio = ours.rate / theirs.rate
                claim = f"{family}, {name}: {ours.rate:.0f} MB/s, {ratio:.0f} times the reference's {theirs.rate:.1f}"
                verdict(claim, ratio >= 10 and not ours.wrong)


if __name__ == "__main__":
    main(sys.argv[1:] or FAMILIES)
