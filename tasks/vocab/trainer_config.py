"""A tokenizer before training: its steps and its trainer's options, from objects, `--like` or `--preset`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.groups import VocabSettings
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.config.values import keyword_to_flag
from tokenmill.tasks.encode.config import (
    BYTE_ALPHABET,
    BYTE_TOKENS,
    SPLIT_PATTERNS,
    TokenizerJson,
    flatten_steps,
    group_added_tokens,
    read_vocab,
)
from tokenmill.tasks.encode.load import CONFIG_FILE, EXTENDING_FILE, TOKENIZER_FILE, save_named_tokenizer
from tokenmill.tasks.encode.reference import EMPTY_MODEL, build_normalizer

SPECIAL = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
AFFIXES = ("continuing_subword_prefix", "end_of_word_suffix")
NEW_TOKENS_FILE = "new_tokens.json"
BASE_FILE = "base.json"  # in the scratch folder: the tokenizer that is being extended
UNIGRAM_OPTIONS = ("shrinking_factor", "n_sub_iterations", "max_piece_length", "unk_token")
PLAIN_OPTIONS = ("vocab_size", "min_frequency", "limit_alphabet", "max_token_length", *AFFIXES)


@dataclass(frozen=True)
class BpeRules:
    """The options of `BpeTrainer`."""

    vocab_size: int
    first_tokens: tuple[str, ...]  # the special ones, and those of byte fallback
    initial_alphabet: str = ""
    min_frequency: int = 0
    limit_alphabet: int | None = None
    max_token_length: int | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


@dataclass(frozen=True)
class UnigramRules:
    """The options that only `UnigramTrainer` has."""

    shrinking_factor: float = 0.75
    n_sub_iterations: int = 2
    max_piece_length: int = 16
    unk_token: str | None = None


@dataclass(frozen=True)
class TrainerConfig:
    """An untrained tokenizer, and the rules by which to train it."""

    config: TokenizerJson  # tokenizer.json with no vocabulary
    tokenizer_config: TokenizerJson
    splitting: TokenizerJson  # the part that decides the words, as a tokenizer.json of its own
    rules: BpeRules
    unigram: UnigramRules | None = None
    base: str | None = None  # under `--extend`, a hash of that tokenizer
    base_size: int = 0

    @property
    def digest(self) -> str:
        """A hash of its configuration and its rules."""
        more = [asdict(self.unigram)] if self.unigram else [self.base] if self.base else []
        return stable_hash(self.config, self.tokenizer_config, asdict(self.rules), *more)


def trainer_options(trainer: Any) -> dict[str, Any]:
    """The options of a stock trainer, as plain data. Any other trainer raises InputError."""
    if isinstance(trainer, trainers.UnigramTrainer):
        state = orjson.loads(trainer.__getstate__())["UnigramTrainer"]  # it has no attributes for its own options
        options = {name: state[name] for name in ("vocab_size", "initial_alphabet", *UNIGRAM_OPTIONS)}
        specials = [token | {"special": True} for token in state["special_tokens"]]
        return options | {"model": "Unigram", "special_tokens": specials}
    if not isinstance(trainer, trainers.BpeTrainer | trainers.WordPieceTrainer):
        raise InputError(
            f"trainer= is a {type(trainer).__name__}.", "Pass a BpeTrainer, a WordPieceTrainer or a UnigramTrainer."
        )
    # A trainer that has been used holds its words, so its attributes are cheaper than its state.
    options = {name: getattr(trainer, name, None) for name in (*PLAIN_OPTIONS, "initial_alphabet")}
    options["model"] = "BPE" if isinstance(trainer, trainers.BpeTrainer) else "WordPiece"
    return options | {"special_tokens": [token.__getstate__() | {"special": True} for token in trainer.special_tokens]}


def make_trainer_config(
    name: str | None, folder: Path, trainer: TokenizerJson, settings: Settings, is_own: bool
) -> TrainerConfig:
    """Make the trainer config from a tokenizer, a trainer's options and the settings.

    `folder` holds the tokenizer, unless it has a name. One that `is_own` is trained just as the reference would.
    """
    if name is not None:
        save_named_tokenizer(name, folder, settings.run.storage_option, "--like")
    config = orjson.loads((folder / TOKENIZER_FILE).read_bytes())
    model, given = config["model"], settings[VocabSettings]
    if model["type"] not in ("BPE", "WordPiece", "Unigram"):
        raise InputError(
            f"The tokenizer's model is {model['type']}, and tokenmill trains only BPE, WordPiece and Unigram.",
            "Start from one of those, or from a --preset.",
        )
    if trainer.get("model", model["type"]) != model["type"]:
        raise InputError(f"The tokenizer's model is {model['type']}, and the trainer is for {trainer['model']}.")
    unigram = _unigram_rules(model, trainer, given, is_own) if model["type"] == "Unigram" else None
    own_added = [_without_id(token) for token in config["added_tokens"]] if is_own else []
    specials = {token["content"]: token for token in _special_tokens(config, trainer, given, is_own)}
    if unigram and unigram.unk_token and unigram.unk_token not in specials:
        specials = {unigram.unk_token: {"content": unigram.unk_token, **SPECIAL}} | specials
    if "" in specials:
        raise InputError("--special-tokens holds an empty token.", "Drop it.")

    options: dict[str, Any] = {name: model.get(name) or None for name in AFFIXES} | dict(trainer)
    options |= {name: value for name in PLAIN_OPTIONS if (value := getattr(given, name)) is not None}
    if not options.get("vocab_size"):
        raise InputError("--vocab-size is needed.", "Give the number of tokens to make, such as 32000.")
    alphabet = {*given.initial_alphabet, *trainer.get("initial_alphabet", ())}
    rules = BpeRules(
        first_tokens=(*specials, *(BYTE_TOKENS if model.get("byte_fallback") and not is_own else ())),
        initial_alphabet="".join(sorted(alphabet.union(BYTE_ALPHABET if is_byte_level(config) and not is_own else ()))),
        **{name: options[name] for name in PLAIN_OPTIONS if options.get(name) is not None},
    )
    splitting = _splitting_steps(config, own_added)
    config["model"] = {key: value for key, value in model.items() if key not in ("vocab", "merges")}
    config["added_tokens"] = [*specials.values(), *(token for token in own_added if token["content"] not in specials)]
    return TrainerConfig(config, orjson.loads((folder / CONFIG_FILE).read_bytes()), splitting, rules, unigram)


def make_extension_config(name: str | None, folder: Path, settings: Settings) -> TrainerConfig:
    """The trainer config for `--extend`. It leaves the tokenizer in `folder` as BASE_FILE."""
    if name is not None:
        save_named_tokenizer(name, folder, settings.run.storage_option, "--extend")
    config = orjson.loads((folder / TOKENIZER_FILE).rename(folder / BASE_FILE).read_bytes())
    model, given = config["model"], settings[VocabSettings]
    if model["type"] != "BPE" or not model["vocab"]:
        kind = f"a {model['type']}" if model["vocab"] else "untrained"
        raise InputError(f"--extend needs a trained BPE, and this tokenizer is {kind}.", "Train a new one with --like.")
    if given.add_tokens is None:
        raise InputError("--extend needs --add-tokens.", "Give the number of new tokens, such as 8000.")
    own = {"vocab_size", "special_tokens", "limit_alphabet", "initial_alphabet", "max_token_length", *AFFIXES}
    _refuse_flags(given, {*own, "word_table"}, "--extend, which keeps the tokenizer's own rules")
    base_size = max(read_vocab(config).values()) + 1
    affixes: dict[str, Any] = {name: model[name] or None for name in AFFIXES}
    rules = BpeRules(base_size + given.add_tokens, (), min_frequency=given.min_frequency or 0, **affixes)
    splitting = _splitting_steps(config, config["added_tokens"])
    extras = orjson.loads((folder / CONFIG_FILE).read_bytes()) | orjson.loads((folder / EXTENDING_FILE).read_bytes())
    return TrainerConfig(splitting, extras, splitting, rules, base=stable_hash(config), base_size=base_size)


def _splitting_steps(config: TokenizerJson, added_tokens: list[Any]) -> TokenizerJson:
    steps = {name: config[name] for name in ("normalizer", "pre_tokenizer")}
    return steps | {"model": EMPTY_MODEL, "added_tokens": [token | {"id": n} for n, token in enumerate(added_tokens)]}


def _unigram_rules(model: TokenizerJson, trainer: TokenizerJson, given: VocabSettings, is_own: bool) -> UnigramRules:
    _refuse_flags(given, {"min_frequency", "word_table", *AFFIXES}, "a Unigram model")
    options = {name: trainer[name] for name in UNIGRAM_OPTIONS if trainer.get(name) is not None}
    if model["unk_id"] is not None and not is_own:
        options.setdefault("unk_token", model["vocab"][model["unk_id"]][0])
    if given.max_token_length is not None:
        options["max_piece_length"] = given.max_token_length - 1
    rules = UnigramRules(**options)
    if not 0 < rules.shrinking_factor < 1 or rules.n_sub_iterations < 1:
        raise InputError("The trainer needs a shrinking_factor between 0 and 1, and at least one sub-iteration.")
    return rules


def _refuse_flags(given: VocabSettings, names: set[str], context: str) -> None:
    for name in sorted(names):
        if getattr(given, name) != VocabSettings.model_fields[name].default:
            raise InputError(f"{keyword_to_flag(name)} does not apply to {context}.", "Drop it.")


def _without_id(token: TokenizerJson) -> dict[str, Any]:
    return {key: value for key, value in token.items() if key != "id"}


def _special_tokens(
    config: TokenizerJson, trainer: TokenizerJson, given: VocabSettings, is_own: bool
) -> Iterator[dict[str, Any]]:
    """The special tokens, in the order of their ids.

    A later entry for a token replaces an earlier one's options, and keeps its place.
    """
    yield from ({"content": token, **SPECIAL} for token in given.special_tokens)
    yield from trainer.get("special_tokens", ())
    if not is_own:
        needed = [config["model"].get("unk_token"), *template_tokens(config)]
        had = {token["content"]: token for token in sorted(config["added_tokens"], key=lambda token: token["id"])}
        yield from (_without_id(token) for token in had.values() if token["special"] or token["content"] in needed)
        yield from ({"content": token, **SPECIAL} for token in needed if token and token not in had)


def write_tokenizer_config(folder: Path, entries: TokenizerJson) -> None:
    """Write a trained tokenizer's tokenizer_config.json."""
    # The generic class takes tokenizer.json as it is. A model's own class would rebuild parts of it.
    entries = {**entries, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / CONFIG_FILE).write_bytes(orjson.dumps(entries, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS))


def post_processor_steps(config: TokenizerJson) -> list[Any]:
    """A tokenizer's post-processor as a list of steps."""
    processor = config["post_processor"]
    return processor.get("processors", [processor]) if processor else []


def template_tokens(config: TokenizerJson) -> Iterator[str]:
    """The tokens whose ids the template and the padding spell out."""
    for step in post_processor_steps(config):
        yield from (step[role][0] for role in ("cls", "sep") if role in step)
        yield from (token for entry in step.get("special_tokens", {}).values() for token in entry["tokens"])
    if config["padding"]:
        yield config["padding"]["pad_token"]


def is_byte_level(config: TokenizerJson) -> bool:
    """Whether a tokenizer's normalizer or pre-tokenizer has a ByteLevel step."""
    steps = (*flatten_steps(config["normalizer"]), *flatten_steps(config["pre_tokenizer"]))
    return any(step["type"] == "ByteLevel" for step in steps)


def added_words(splitting: TokenizerJson) -> dict[int, str] | None:
    """The spelling of each added token by its id, since the reference counts an added token as a word.

    None if any of those words can take in the spaces around it.
    """
    groups = group_added_tokens(splitting, build_normalizer(flatten_steps(splitting["normalizer"])))
    if any(token["lstrip"] or token["rstrip"] for token in splitting["added_tokens"]):
        return None
    return {token["id"]: spelling for group in groups for spelling, token in group.items()}


def words_are_bytes(splitting: TokenizerJson) -> bool:
    """Whether words are kept as the text's own bytes, and not in the characters that the model sees for them."""
    added = added_words(splitting)
    is_printable = added is not None and all("!" <= char <= "~" for word in added.values() for char in word)
    ends_in_bytes = [step["type"] for step in flatten_steps(splitting["pre_tokenizer"])][-1:] == ["ByteLevel"]
    return ends_in_bytes and is_printable


def _gpt2_preset() -> Tokenizer:
    """GPT-2's recipe: byte-level BPE, with `<|endoftext|>`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def _llama3_preset() -> Tokenizer:
    """Llama 3's recipe: byte-level BPE with its split pattern, and `<|begin_of_text|>` before each text."""
    tokenizer, bos = Tokenizer(models.BPE(ignore_merges=True)), "<|begin_of_text|>"
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERNS["llama3"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    template = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", [(bos, 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    tokenizer.add_special_tokens([bos, "<|end_of_text|>"])
    return tokenizer


def _bert_preset() -> Tokenizer:
    """Uncased BERT's recipe: WordPiece, with `[CLS]` and `[SEP]` around each text."""
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    return tokenizer


def _unigram_preset() -> Tokenizer:
    """SentencePiece's recipe: Unigram over NFKC text with marked spaces, and `</s>` after each text."""
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0)], 0, False))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(r"\s+"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 2)])
    tokenizer.add_special_tokens(["<unk>", "<pad>", "</s>"])
    return tokenizer


PRESETS = {"gpt2": _gpt2_preset, "llama3": _llama3_preset, "bert": _bert_preset, "unigram": _unigram_preset}
