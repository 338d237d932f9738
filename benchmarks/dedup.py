"""`dedup`: what it finds of planted copies, its speed beside datatrove's, and its memory and disk.

dedup.py [recall] [speed] [whole] [short] [templates] [scale]
"""

import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import orjson
from harness import (
    DATA,
    GPT2,
    Run,
    Verdicts,
    command,
    corpus,
    documents,
    fresh,
    measure,
    peer_python,
    tokenize,
    watch_disk,
)
from pipelines import halves

UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\ua4cf\uf900-\ufaff\uff01-\uff9f"
WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
HAN = re.compile("[\u4e00-\u9fff]")
KANA = re.compile("[\u3040-\u30ff]")
NEAR = ("--near", 0.8)
PLANTED = 3000
PEERS_PART = 10  # datatrove gets every tenth document of `code`
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
source, out = sys.argv[1:]
writer = JsonlWriter(f"{out}/kept", compression=None)
stages = [
    (2, [JsonlReader(source), minhash.MinhashDedupSignature(f"{out}/signatures")]),
    (14, [minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")]),
    (1, [minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")]),
    (2, [JsonlReader(source), minhash.MinhashDedupFilter(f"{out}/remove"), writer]),
]
for number, (tasks, steps) in enumerate(stages):
    LocalPipelineExecutor(steps, tasks=tasks, workers=min(tasks, 2), logging_dir=f"{out}/logs/{number}").run()
"""


def shingles(text: str) -> set[tuple[str, ...]]:
    words = WORD.findall(text.casefold())
    return {tuple(words[start : start + 5]) for start in range(max(len(words) - 4, 1))}


def jaccard(one: set, other: set) -> float:
    return len(one & other) / len(one | other)


def edited(text: str, rng: random.Random) -> str:
    """A copy with up to 2% of its words changed, and perhaps a line added or its end cut off."""
    rate = rng.uniform(0, 0.02)
    text = WORD.sub(lambda word: f" x{rng.randrange(10**6)} " if rng.random() < rate else word[0], text)
    return rng.choice([text, f"Copied from elsewhere\n{text}", text[: int(len(text) * rng.uniform(0.93, 1))]])


def tokenized(name: str, texts: Iterable[str]) -> Path:
    with (source := DATA / f"{name}.jsonl").open("wb") as file:
        file.writelines(orjson.dumps({"text": text}) + b"\n" for text in texts)
    measure(tokenize(source, "--tokenizer", GPT2, "--append-eos", "--on-empty", "keep", "--output", fresh(name)))
    source.unlink()
    return DATA / name


def dedup(source: Path, *flags: object) -> Run:
    words = command("dedup", source, *flags, "--memory", "1GB", "--output", fresh("unique"))
    return measure(words, sample_seconds=0.2)


def removed() -> dict[int, int]:
    """The rows that the last run removed, each with the row that stays for it."""
    lines = map(orjson.loads, (DATA / "unique/.tokenmill/duplicates.jsonl").read_bytes().splitlines())
    return {line["row"]: line["duplicate_of"] for line in lines}


def least_similarity(keepers: dict[int, int], text: Callable[[int], str]) -> float:
    """The least exact similarity of a removed row to the one that stays for it. It is 0 if that has gone too."""
    return min(
        0 if keeper in keepers else jaccard(shingles(text(row)), shingles(text(keeper)))
        for row, keeper in keepers.items()
    )


def recall(verdict: Verdicts, name: str) -> None:
    rng, texts = random.Random(0), list(documents(corpus(name)))
    chinese = {row for row, text in enumerate(texts) if len(HAN.findall(text)) > 100 and not KANA.search(text)}
    originals = rng.sample(range(len(texts)), PLANTED) + rng.sample(sorted(chinese), min(len(chinese), PLANTED // 3))
    pairs = [(row, len(texts) + number) for number, row in enumerate(originals)]
    texts += [edited(texts[row], rng) for row in originals]
    source = tokenized("planted", texts)

    dedup(source)
    firsts = {text: row for row, text in reversed(list(enumerate(texts)))}
    copies = {row: firsts[text] for row, text in enumerate(texts) if firsts[text] != row}
    verdict(f"{name}: the {len(copies):,} exact duplicates are those of a Python dict", removed() == copies)

    dedup(source, *NEAR)
    first_of = removed()
    close = [pair for pair in pairs if 0.9 <= jaccard(*(shingles(texts[row]) for row in pair)) < 1]
    for kind, own in (("all", close), ("Chinese", [pair for pair in close if pair[0] in chinese])):
        found = sum(first_of.get(one, one) == first_of.get(other, other) for one, other in own)
        if own:
            verdict(f"{name}, {kind}: {found:,} of {len(own):,} pairs from 0.9 to under 1", found >= 0.97 * len(own))
    least = least_similarity(first_of, texts.__getitem__)
    verdict(f"{name}: each of {len(first_of):,} removed texts is {least:.3f} or more to one that stays", least >= 0.7)


def speed(verdict: Verdicts) -> None:
    datatrove = peer_python("minhash", "datatrove[processing]==0.10.1", "spacy", "orjson", "xxhash<4")
    with (part := DATA / "code-part.jsonl").open("wb") as file, corpus("code").open("rb") as lines:
        file.writelines(islice(lines, 0, None, PEERS_PART))
    encoding = measure(tokenize(halves([part]), "--tokenizer", GPT2, "--memory", "1GB", "--output", fresh("ids")))
    ours = dedup(DATA / "ids", *NEAR)
    print(f"       the part: {ours}, {ours.summary['skipped']} of {ours.summary['records']:,}; tokenize {encoding}")
    theirs = measure([datatrove, "-c", DATATROVE, DATA / "halves", fresh("peer")], sample_seconds=2)
    kept = sum(1 for _ in documents(*DATA.glob("peer/kept/*.jsonl")))
    print(f"       datatrove on the part: {theirs}, {ours.summary['records'] - kept:,} removed")
    with_encoding = theirs.seconds / (ours.seconds + encoding.seconds)
    ratio = theirs.seconds / ours.seconds
    verdict(f"{ratio:.0f} times as fast, or {with_encoding:.0f} times with tokenizing", ratio >= 10)


def whole(verdict: Verdicts) -> None:
    """All of `code`. `whole_job.py` compares its time with the release's."""
    measure(tokenize(corpus("code"), "--tokenizer", GPT2, "--memory", "1GB", "--output", fresh("ids")))
    run = dedup(DATA / "ids", *NEAR)
    verdict(f"the whole of code: {run}, under 1 GB", run.peak_bytes <= 1e9)
    keepers = removed()
    wanted = {*keepers, *keepers.values()}
    texts = {row: text for row, text in enumerate(documents(corpus("code"))) if row in wanted}
    least = least_similarity(keepers, texts.__getitem__)
    verdict(f"code: each of {len(keepers):,} removed texts is {least:.3f} or more to one that stays", least >= 0.7)


def short_records(count: int) -> Iterator[str]:
    """Texts of 10 to 30 words of `prose`. Of every 20, one is a copy of any earlier one, and one has a word added."""
    words = [word for text in islice(documents(corpus("prose")), 2000) for word in text.split() if word.isalpha()]

    def original(number: int) -> str:
        rng = random.Random(number)
        return " ".join(rng.choices(words, k=rng.randint(10, 30)))

    rng = random.Random(0)
    for number in range(count):
        earlier = rng.randrange(number // 20 + 1) * 20 + rng.randrange(18)
        yield original(number) if number % 20 < 18 else original(earlier) + " indeed" * (number % 2)


def short(verdict: Verdicts) -> None:
    runs = []
    for count in (10**6, 10**7):
        source = tokenized("short", short_records(count))
        with watch_disk(fresh("unique"), 1) as disk:
            runs.append(run := dedup(source, *NEAR))
        lost = count - run.summary["rows"]
        verdict(
            f"{count:,} short records: {run}, {max(disk) / 1e9:.2f} GB of disk",
            run.peak_bytes <= 1e9 and max(disk) <= 5e9,
        )
        verdict(f"{lost:,} are removed, of {count // 10:,} that were planted", 0.99 * count / 10 <= lost <= count / 10)
    ratio = runs[1].seconds / runs[0].seconds
    verdict(f"ten times the records take {ratio:.1f} times as long", ratio <= 12)


def templates(verdict: Verdicts) -> None:
    def filled(shared: int, own: int) -> Callable[[int], str]:
        template = " ".join(f"t{place}" for place in range(shared + 4))
        return lambda number: " ".join([template, *(f"{number}x{place}" for place in range(own))])

    for count, text in (
        (10**6, "{} is the number of this record".format),
        (10**6, filled(10, 10)),  # each has half of its 5-grams in common with every other
        (10**5, filled(64, 18)),
    ):
        similarity = jaccard(shingles(text(0)), shingles(text(1)))
        run = dedup(tokenized("templates", map(text, range(count))), *NEAR)
        lost = count - run.summary["rows"]
        verdict(f"{count:,} records that are all at {similarity:.2f} to each other lose {lost}: {run}", not lost)


def scale(verdict: Verdicts) -> None:
    peaks = []
    for count, flags in ((200_000, NEAR), (2_000_000, NEAR), (10_000_000, ())):
        # The number is in every 5-gram, so no two records have one in common.
        run = dedup(tokenized("distinct", (f"This is record {number} of very many" for number in range(count))), *flags)
        verdict(f"{count:,} distinct records {flags}: {run}, none lost", run.summary["rows"] == count)
        peaks.append(run.peak_bytes)
    verdict(f"ten times the records take {peaks[1] / peaks[0]:.2f} times the memory", peaks[1] < 1.2 * peaks[0])

    run = dedup(tokenized("copies", ["One and the same text, again and again."] * 10**6), *NEAR)
    verdict(f"a million copies leave one: {run}", run.summary["rows"] == 1)

    def link(start: int) -> str:
        return " ".join(map(str, range(start, start + 120)))

    for count in (50_000, 500_000):
        run = dedup(tokenized("chain", map(link, range(count))), *NEAR)
        least = least_similarity(removed(), link)
        claim = (
            f"a chain of {count:,} texts leaves {run.summary['rows']:,}, and the rest are {least:.3f} or more to those"
        )
        verdict(f"{claim}: {run}", least >= 0.7 and run.summary["rows"] < count / 10)


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["recall", "speed", "whole", "short", "templates", "scale"]
    with Verdicts() as verdict:
        for name in ("prose", "multilingual") if "recall" in chosen else ():
            recall(verdict, name)
        for check in (speed, whole, short, templates, scale):
            if check.__name__ in chosen:
                check(verdict)
