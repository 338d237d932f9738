"""Exact rounds beside the stock trainer, Unigram beside SentencePiece, and SmolLM2 extended by two languages.

train_models.py [rounds] [unigram] [extend]
"""

import json
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import training
from harness import DATA, Verdicts, both_corpora, command, documents, fresh, measure, peer_python
from tokenizers import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_ONE_IN = 20  # documents
PEERS_PART = 4  # SentencePiece gets every fourth line
LEAST_SCRIPT_BYTES = 20_000
SENTENCEPIECE = """
import json, sys, sentencepiece
source, prefix, held_out = sys.argv[1:]
sentencepiece.SentencePieceTrainer.train(input=source, model_prefix=prefix, vocab_size=32000, num_threads=2,
                                         character_coverage=1.0, max_sentence_length=2**16, minloglevel=2)
model = sentencepiece.SentencePieceProcessor(f"{prefix}.model")
print(json.dumps({name: sum(map(len, model.encode(lines))) for name, lines in json.load(open(held_out)).items()}))
"""


def script_of(line: str) -> str:
    """The script of most of a line's letters, by the first word of their names in Unicode."""
    names = Counter(unicodedata.name(char, "").partition(" ")[0] for char in line[:60] if char.isalpha())
    name = max(names, key=names.get, default="")
    return "KANA" if names["HIRAGANA"] + names["KATAKANA"] else name


def lines_of(is_held_out: bool) -> Iterable[str]:
    for number, text in enumerate(documents(*both_corpora())):
        if (number % HELD_OUT_ONE_IN == 0) == is_held_out:
            yield from filter(None, (" ".join(line.split()) for line in text.split("\n")))


def held_out() -> dict[str, list[str]]:
    by_script = defaultdict(list)
    for line in lines_of(is_held_out=True):
        by_script[script_of(line)].append(line)
    return {name: own for name, own in by_script.items() if name and len("".join(own).encode()) >= LEAST_SCRIPT_BYTES}


def written(name: str, lines: Iterable[str]) -> Path:
    with (path := DATA / name).open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def token_count(tokenizer: Tokenizer, lines: list[str]) -> int:
    return sum(map(len, tokenizer.encode_batch_fast(lines, add_special_tokens=False)))


def trained() -> Tokenizer:
    return Tokenizer.from_file(str(DATA / "tok/tokenizer.json"))


def rounds(verdict: Verdicts) -> None:
    def train(who: str, name: str, *more: object) -> tuple:
        run = measure([sys.executable, training.__file__, who, name, training.lines_file(), fresh("tok"), *more])
        return run, json.loads((DATA / "tok/tokenizer.json").read_bytes())["model"]

    for name in (training.JOB_2, training.BYTE_LEVEL):
        whole, _ = [train("tokenmill", name, "2GB") for _ in range(2)][1]  # the first fills the cache of kernels
        table = whole.summary["word_bytes"] // 10
        run, model = train("tokenmill", name, "2GB", "", table)
        verdict(f"{name}, in a table of {table:,} bytes: the stock trainer's model", model == train("stock", name)[1])
        ratio = run.seconds / whole.seconds
        verdict(f"in rounds {run}, in memory {whole}: {ratio:.1f} times as long", ratio <= 4)


def unigram(verdict: Verdicts) -> None:
    def train(source: Path) -> object:
        flags = ["--preset", "unigram", "--vocab-size", 32_000, "--memory", "1GB", "--output", fresh("tok")]
        return measure(command("train", source, *flags), sample_seconds=0.2)

    lines, others = list(lines_of(is_held_out=False)), held_out()
    run = train(written("lines.txt", lines))
    verdict(f"all the lines: {run}", run.peak_bytes <= 1e9)
    ours = train(part := written("lines.txt", lines[::PEERS_PART]))
    (DATA / "held-out.json").write_text(json.dumps(others))
    python = peer_python("sentencepiece", "sentencepiece")
    theirs = measure([python, "-c", SENTENCEPIECE, part, DATA / "peer", DATA / "held-out.json"], sample_seconds=1)
    ratio = theirs.seconds / ours.seconds
    verdict(f"a part: tokenmill {ours}, SentencePiece {theirs}: {ratio:.1f} times as fast", ratio >= 3)
    for name, count in theirs.summary.items():
        more = token_count(trained(), others[name]) / count - 1
        verdict(f"{name}: {more:+.1%} tokens against SentencePiece's {count:,}", more <= 0.01)


def extend(verdict: Verdicts) -> None:
    from transformers import AutoTokenizer

    def language_of(line: str) -> str:
        is_russian = not set(line).isdisjoint("ыэ") and set(line).isdisjoint("іїєў")
        return {"CYRILLIC": "Russian" * is_russian, "CJK": "Chinese"}.get(script_of(line), "English" * line.isascii())

    source = written("lines.txt", (line for line in lines_of(False) if language_of(line) in ("Russian", "Chinese")))
    run = measure(command("train", source, "--extend", SMOL, "--add-tokens", 8000, "--output", fresh("tok")))
    print(f"       {source.stat().st_size / 1e6:.0f} MB: {run}")
    old, new = (AutoTokenizer.from_pretrained(name).backend_tokenizer for name in (SMOL, DATA / "tok"))
    for language, most in (("Russian", -0.35), ("Chinese", -0.35), ("English", 0)):
        lines = [line for line in lines_of(is_held_out=True) if language_of(line) == language]
        more = token_count(new, lines) / token_count(old, lines) - 1
        verdict(f"{language}: {more:+.1%} tokens", more <= most)


if __name__ == "__main__":
    with Verdicts() as verdict:
        for check in (rounds, unigram, extend):
            if check.__name__ in (sys.argv[1:] or [check.__name__]):
                check(verdict)
