"""A small tokenizer of each configuration that cannot be downloaded, trained on the spot by the reference."""

import functools
import json

from support import PROSE, T5, backend, hub, tricky_texts
from tokenizers import Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from tokenmill.tasks.encode.config import SPLIT_PATTERNS

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
FALLBACK = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}


UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    **{name: [pattern] for name, pattern in SPLIT_PATTERNS.items()},
    "qwen3.5": [
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    ],
    "tekken": [rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"],
    "deepseek": [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
    ],
    "bloom": [r" ?[^(\s|[.,!?…。，、।۔،])]+"],
}
CLIP_PATTERN = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


def by_pattern(name):
    splits = [p.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    return p.Sequence([*splits, p.ByteLevel(add_prefix_space=False, use_regex=False)])


def falcon(**options):
    triples = p.Split(Regex("[0-9][0-9][0-9]"), "isolated")
    steps = p.Sequence([p.Punctuation("contiguous"), p.ByteLevel(False), p.Digits(False), triples])
    return byte_level(models.BPE(), None, steps, **options)


def clip(**options):
    normalizer = n.Sequence([n.NFC(), n.Replace(Regex(r"\s+"), " "), n.Lowercase()])
    steps = p.Sequence([p.Split(Regex(CLIP_PATTERN), "removed", invert=True), p.ByteLevel(False)])
    plain = [char + suffix for suffix in ("", "</w>") for char in sorted(p.ByteLevel.alphabet())]
    return train(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"), normalizer, steps, plain=plain, **options)


def gemma(**options):
    steps = n.Replace(" ", "▁"), p.Split(" ", "merged_with_previous")
    return train(models.BPE(**FALLBACK), *steps, trained_on=WORDS, plain=BYTES, **options)


def deberta(**options):
    normalizer = n.Sequence([n.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), n.NFC(), n.Strip(False, True)])
    return train(models.Unigram(), normalizer, p.Sequence([p.Metaspace()]), **options)


def job_2():
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = n.Sequence([n.Lowercase(), n.NFKC(), n.StripAccents()])
    tokenizer.pre_tokenizer = p.Sequence([p.Metaspace(), p.ByteLevel()])
    return tokenizer


def train(model, normalizer=None, pre_tokenizer=None, *, trained_on=None, texts=(), size=1500, plain=()):
    """`plain` tokens are in the vocabulary and not special. SentencePiece trains on words, and encodes whole texts."""
    tokenizer, specials = Tokenizer(model), ["<unk>", "[UNK]", "<s>", "</s>"]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, trained_on or pre_tokenizer
    options = {"vocab_size": size, "special_tokens": [*specials, *plain], "show_progress": False}
    if suffix := getattr(model, "end_of_word_suffix", None):
        options["end_of_word_suffix"] = suffix
    if isinstance(model, models.Unigram):
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        trainer = (trainers.WordPieceTrainer if isinstance(model, models.WordPiece) else trainers.BpeTrainer)(**options)
    tokenizer.train_from_iterator(texts or [*PROSE[:20], *tricky_texts(0, 25)], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    config = json.loads(tokenizer.to_str())
    config["added_tokens"] = [token for token in config["added_tokens"] if token["content"] in specials]
    if isinstance(model, models.Unigram):
        config["model"]["byte_fallback"] = bool(plain)
        config["model"]["vocab"] = [(piece, round(score, 1)) for piece, score in config["model"]["vocab"]]  # for ties
    return json.dumps(config)


def byte_level(model, normalizer, pre_tokenizer, **options):
    return train(model, normalizer, pre_tokenizer, plain=sorted(p.ByteLevel.alphabet()), **options)


def converted_sentencepiece():
    return n.Sequence([hub(T5).backend_tokenizer.normalizer, n.Strip(False, True), n.Replace(Regex(" {2,}"), "▁")])


LLAMA_2, WORDS = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), p.Split(Regex("▁*[^▁]+"), "isolated")
TRAINED = {
    "llama3": lambda **o: byte_level(models.BPE(ignore_merges=True), None, by_pattern("llama3"), **o),
    "qwen": lambda **o: byte_level(models.BPE(), n.NFC(), by_pattern("qwen"), **o),
    "o200k": lambda **o: byte_level(models.BPE(ignore_merges=True), None, by_pattern("o200k"), **o),
    "qwen3.5": lambda **o: byte_level(models.BPE(), n.NFC(), by_pattern("qwen3.5"), **o),
    "tekken": lambda **o: byte_level(models.BPE(ignore_merges=True), None, by_pattern("tekken"), **o),
    "deepseek": lambda **o: byte_level(models.BPE(), None, by_pattern("deepseek"), **o),
    "bloom": lambda **o: byte_level(models.BPE(), None, by_pattern("bloom"), **o),
    "falcon": falcon,
    "clip": clip,
    "gemma": gemma,
    "deberta": deberta,
    "digits": lambda **o: byte_level(models.BPE(), None, p.Sequence([p.Digits(True), p.ByteLevel(False)]), **o),
    "job 2": lambda **o: train(job_2().model, job_2().normalizer, job_2().pre_tokenizer, **o),
    "llama2": lambda **o: train(models.BPE(**FALLBACK), LLAMA_2, trained_on=WORDS, plain=BYTES, **o),
    "mistral": lambda **o: train(
        models.BPE(**FALLBACK), None, p.Metaspace("▁", "first", False), trained_on=p.Metaspace(), plain=BYTES, **o
    ),
    "merges across words": lambda **o: train(models.BPE(**FALLBACK), LLAMA_2, plain=BYTES[:200], **o),
    "plain bpe": lambda **o: train(
        models.BPE(unk_token="<unk>"), n.Sequence([n.Nmt(), n.NFKD(), n.Strip(), n.NFC()]), p.Whitespace(), **o
    ),
    "wordpiece": lambda **o: train(
        models.WordPiece(), n.NFD(), p.Sequence([p.WhitespaceSplit(), p.Punctuation(), p.Digits()]), **o
    ),
    "unigram": lambda **o: train(models.Unigram(), converted_sentencepiece(), p.Metaspace(), plain=BYTES, **o),
}


@functools.cache
def _saved(name):
    return TRAINED[name]()


def family(name):
    """A fresh copy of a trained tokenizer, or of one from the Hub."""
    return Tokenizer.from_str(_saved(name)) if name in TRAINED else backend(name)
