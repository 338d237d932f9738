"""Fine-tuning data beside transformers: chats with their masks, and offsets with word ids. Every row is compared.

fine_tuning.py [chats [MB]] | [offsets]
"""

import random
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from harness import BERT, DATA, GPT2, Verdicts, corpus, documents, fresh, measure, rows_of, tokenize

SMOL, XLMR = "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/xlm-roberta-base"
IGNORED = -100
# The stock template gives an empty mask, so the peer gets one with markers, which writes the same text.
TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED_TURN = (
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}{% generation %}"
    "{{message['content'] + '<|im_end|>\n'}}{% endgeneration %}"
    "{% else %}{{message['content'] + '<|im_end|>\n'}}{% endif %}"
)
BATCH_BYTES = 2**20


def chats_file(megabytes: int) -> Path:
    """Conversations of 1 to 4 exchanges, cut from `prose` at seeded places. They have about 3 KB each."""
    path, rng = DATA / f"chats-{megabytes}.jsonl", random.Random(0)
    if path.exists():
        return path
    words = (word for text in cycle(documents(corpus("prose"))) for word in text.split(" ") if word)
    with path.with_suffix(".partial").open("wb") as file:
        while file.tell() < megabytes * 10**6:
            turns = [("user", 10, 70), ("assistant", 30, 250)] * rng.randint(1, 4)
            messages = [
                {"role": role, "content": " ".join(islice(words, rng.randint(least, most)))}
                for role, least, most in turns
            ]
            file.write(orjson.dumps({"messages": messages}) + b"\n")
    return path.with_suffix(".partial").rename(path)


def map_with_datasets(path: str, output: str) -> None:
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    template = tokenizer.chat_template.replace(TURN, MARKED_TURN)

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        rows = tokenizer.apply_chat_template(
            batch["messages"], chat_template=template, return_assistant_tokens_mask=True
        )
        return {"input_ids": rows["input_ids"], "assistant_masks": rows["assistant_masks"]}

    chats = load_dataset("json", data_files=path, split="train", cache_dir=output)
    chats.map(encode, batched=True, num_proc=2, remove_columns="messages", cache_file_name=f"{output}/rows.arrow")


def checksums(rows: Iterable[tuple[pa.Array, np.ndarray]]) -> tuple[int, ...]:
    """Of the rows' lengths, their ids and their masks."""
    sums = (0, 0, 0)
    for ids, mask in rows:
        arrays = (np.asarray(ids.value_lengths()), np.asarray(ids.flatten()), mask)
        sums = tuple(zlib.crc32(array.astype(np.int32), before) for array, before in zip(arrays, sums, strict=True))
    return sums


def chats(verdict: Verdicts, megabytes: int = 500) -> None:
    path, flags = (
        chats_file(megabytes),
        ("--tokenizer", SMOL, "--chat", "messages", "--workers", 2, "--memory", "1.5GB"),
    )
    measure(tokenize(path, *flags, "--limit", 10, "--output", fresh("chats")))  # compiles
    ours = measure(tokenize(path, *flags, "--output", fresh("chats")))
    theirs = measure([sys.executable, __file__, "peer", path, cache := fresh("chats-datasets")])
    print(f"tokenmill     {ours}\ndatasets.map  {theirs}")
    batches = (batch for file in sorted(cache.glob("rows*.arrow")) for batch in pa.ipc.open_stream(file))
    expected = checksums((batch["input_ids"], np.asarray(batch["assistant_masks"].flatten())) for batch in batches)
    # The peer cannot give masks and keep a user's text from spelling control tokens, as a few of these do.
    measure(tokenize(path, *flags, "--trust-special-tokens", "--output", output := fresh("chats")))
    found = checksums(
        (batch["input_ids"], np.asarray(batch["labels"].flatten()) != IGNORED) for batch in rows_of(output)
    )
    verdict(f"the ids and the masks of {ours.summary['rows']:,} conversations are equal", found == expected)
    verdict(f"{theirs.seconds / ours.seconds:.1f} times as fast", theirs.seconds >= 8 * ours.seconds)
    verdict(f"{ours.peak_bytes / 1e6:,.0f} MB at the peak", ours.peak_bytes < 1.5e9)


def batches_of(name: str) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in documents(corpus(name)):
        batch.append(text)
        if (size := size + len(text)) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def offsets(verdict: Verdicts) -> None:
    """On one core, from texts to arrays of ids, offsets and word ids."""
    from transformers import AutoTokenizer

    from tokenmill.tasks.encode.encoder import TextAligner
    from tokenmill.tasks.encode.protocol import WORD

    for model in (GPT2, BERT, XLMR):
        reference = AutoTokenizer.from_pretrained(model).backend_tokenizer
        saved = reference.to_str()
        for name in ("prose", "multilingual"):
            aligner, ours, theirs, wrong, size = TextAligner(saved.encode(), "compiled"), 0.0, 0.0, 0, 0
            for texts in batches_of(name):
                array, started = pa.array(texts, pa.string()), time.thread_time()
                aligned, _ = aligner.align(array)
                bounds = aligner.trim_offsets(array, aligned)
                between = time.thread_time()
                encodings = [reference.encode(text, add_special_tokens=False) for text in texts]
                expected = [(encoding.ids, encoding.offsets, encoding.word_ids) for encoding in encodings]
                ours, theirs = ours + between - started, theirs + time.thread_time() - between
                size += array.nbytes
                for start, (ids, pairs, words) in zip(aligned.tokens.offsets, expected, strict=False):
                    own = slice(start, start + len(ids))
                    found = aligned.tokens.ids[own].tolist(), list(zip(*bounds[own].T.tolist(), strict=True))
                    wrong += (*found, aligned.alignment[own, WORD].tolist()) != (ids, pairs, words)
            rates = f"{size / ours / 1e6:.0f} against {size / theirs / 1e6:.1f} MB/s, {theirs / ours:.1f} times as fast"
            verdict(f"{model} on {name}: {wrong} documents differ; {rates}", not wrong and theirs >= 5 * ours)


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        map_with_datasets(*sys.argv[2:])
        sys.exit()
    with Verdicts() as verdict:
        if sys.argv[1:2] != ["offsets"]:
            chats(verdict, *map(int, sys.argv[2:]))
        if sys.argv[1:2] != ["chats"]:
            offsets(verdict)
