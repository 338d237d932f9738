"""How long the final swap of a replacement takes, on a disk and on S3, beside the run that it ends.

    swap.py [SHARDS]

It needs `weed` on the PATH, as `make test-services` installs it.
"""

import os
import sys
import time
from pathlib import Path
from unittest import mock

os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy-secret")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

from harness import corpus, fresh
from servers import seaweedfs
from tokenizer_files import tokenizer_file

import tokenmill
from tokenmill.flows import transaction


def main(shards: int = 300) -> None:
    text, seconds = corpus("prose"), []
    settings = {"tokenizer": tokenizer_file("GPT-2"), "partition_size": text.stat().st_size // shards, "quiet": True}

    def timed(output, swap=transaction.swap) -> None:
        started = time.monotonic()
        swap(output)
        seconds.append(time.monotonic() - started)

    (server := fresh("swap-s3")).mkdir(parents=True)
    with seaweedfs(server) as endpoint, mock.patch.object(transaction, "swap", timed):
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        for place, output in (("a disk", fresh("swap")), ("S3", "s3://private/swap")):
            tokenmill.tokenize(text, output=output, dashboard="off", **settings)
            data = tokenmill.tokenize(text, output=output, dashboard="off", overwrite=True, append_eos=True, **settings)
            count, share = data.summary["shards"], seconds[-1] / data.summary["seconds"]
            each = 1000 * seconds[-1] / count
            print(f"{place}: {count} shards in {seconds[-1]:.2f} s, or {each:.1f} ms each: {share:.1%} of the run")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
