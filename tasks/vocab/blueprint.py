"""A tokenizer before training: its steps and its trainer's options, from objects, `--like` or `--preset`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson
from tokenizers import trainers

from tokenmill.tasks.dataset.receipts import digest_of
from tokenmill.tasks.encode.config import BYTE_ALPHABET, BYTE_TOKENS, Config, added_spellings, steps_of
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE, save_named
from tokenmill.tasks.encode.reference import EMPTY_MODEL, normalizer_of
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.settings import Settings, VocabSettings

SPECIAL = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
AFFIXES = ("continuing_subword_prefix", "end_of_word_suffix")
PLAIN_OPTIONS = ("vocab_size", "min_frequency", "limit_alphabet", "max_token_length", *AFFIXES)


@dataclass(frozen=True)
class Rules:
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
class Blueprint:
    """An untrained tokenizer, and the rules by which to train it."""

    config: Config  # tokenizer.json with no vocabulary
    extras: Config  # tokenizer_config.json
    splitting: Config  # the part that decides the words, as a tokenizer.json of its own
    rules: Rules

    @property
    def digest(self) -> str:
        """A hash of its configuration and its rules."""
        return digest_of(self.config, self.extras, asdict(self.rules))


def trainer_options(trainer: Any) -> dict[str, Any]:
    """The options of a `BpeTrainer` or a `WordPieceTrainer`, as plain data. Any other trainer raises InputError."""
    if not isinstance(trainer, trainers.BpeTrainer | trainers.WordPieceTrainer):
        raise InputError(
            f"trainer= is a {type(trainer).__name__}. Only a BpeTrainer or a WordPieceTrainer is supported."
        )
    # A trainer that has been used holds its words, so its attributes are cheaper than its state.
    options = {name: getattr(trainer, name, None) for name in (*PLAIN_OPTIONS, "initial_alphabet")}
    options["model"] = "BPE" if isinstance(trainer, trainers.BpeTrainer) else "WordPiece"
    return options | {"special_tokens": [token.__getstate__() | {"special": True} for token in trainer.special_tokens]}


def make_blueprint(name: str | None, folder: Path, trainer: Config, settings: Settings, is_own: bool) -> Blueprint:
    """Make the blueprint from a tokenizer, a trainer's options and the settings.

    `folder` holds the tokenizer, unless it has a name. One that `is_own` is trained just as the reference would.
    """
    if name is not None:
        save_named(name, folder, settings.run.storage_option, "--like")
    config = orjson.loads((folder / TOKENIZER_FILE).read_bytes())
    model, given = config["model"], settings[VocabSettings]
    if model["type"] not in ("BPE", "WordPiece"):
        raise InputError(
            f"The tokenizer's model is {model['type']}, and tokenmill trains only BPE and WordPiece. "
            "Start from one of those, or from a --preset."
        )
    if trainer.get("model", model["type"]) != model["type"]:
        raise InputError(f"The tokenizer's model is {model['type']}, and the trainer is for {trainer['model']}.")
    own_added = [_without_id(token) for token in config["added_tokens"]] if is_own else []
    specials = {token["content"]: token for token in _specials(config, trainer, given, is_own)}
    if "" in specials:
        raise InputError("--special-tokens holds an empty token. Drop it.")

    options: dict[str, Any] = {name: model.get(name) or None for name in AFFIXES} | dict(trainer)
    options |= {name: value for name in PLAIN_OPTIONS if (value := getattr(given, name)) is not None}
    if not options.get("vocab_size"):
        raise InputError("--vocab-size is needed. Give the number of tokens to make, such as 32000.")
    alphabet = {*given.initial_alphabet, *trainer.get("initial_alphabet", ())}
    rules = Rules(
        first_tokens=(*specials, *(BYTE_TOKENS if model.get("byte_fallback") and not is_own else ())),
        initial_alphabet="".join(sorted(alphabet.union(BYTE_ALPHABET if is_byte_level(config) and not is_own else ()))),
        **{name: options[name] for name in PLAIN_OPTIONS if options.get(name) is not None},
    )
    splitting = {name: config[name] for name in ("normalizer", "pre_tokenizer")}
    splitting |= {"model": EMPTY_MODEL, "added_tokens": [token | {"id": n} for n, token in enumerate(own_added)]}
    config["model"] = {key: value for key, value in model.items() if key not in ("vocab", "merges")}
    config["added_tokens"] = [*specials.values(), *(token for token in own_added if token["content"] not in specials)]
    return Blueprint(config, orjson.loads((folder / CONFIG_FILE).read_bytes()), splitting, rules)


def _without_id(token: Config) -> dict[str, Any]:
    return {key: value for key, value in token.items() if key != "id"}


def _specials(config: Config, trainer: Config, given: VocabSettings, is_own: bool) -> Iterator[dict[str, Any]]:
    """The special tokens, in the order of their ids.

    A later entry for a token replaces an earlier one's options, and keeps its place.
    """
    yield from ({"content": token, **SPECIAL} for token in given.special_tokens)
    yield from trainer.get("special_tokens", ())
    if not is_own:
        needed = [config["model"].get("unk_token"), *named_tokens(config)]
        had = {token["content"]: token for token in sorted(config["added_tokens"], key=lambda token: token["id"])}
        yield from (_without_id(token) for token in had.values() if token["special"] or token["content"] in needed)
        yield from ({"content": token, **SPECIAL} for token in needed if token and token not in had)


def processors_of(config: Config) -> list[Any]:
    """A tokenizer's post-processor as a list of steps."""
    processor = config["post_processor"]
    return processor.get("processors", [processor]) if processor else []


def named_tokens(config: Config) -> Iterator[str]:
    """The tokens whose ids the template and the padding spell out."""
    for step in processors_of(config):
        yield from (step[role][0] for role in ("cls", "sep") if role in step)
        yield from (token for entry in step.get("special_tokens", {}).values() for token in entry["tokens"])
    if config["padding"]:
        yield config["padding"]["pad_token"]


def is_byte_level(config: Config) -> bool:
    """Whether a tokenizer's normalizer or pre-tokenizer has a ByteLevel step."""
    steps = (*steps_of(config["normalizer"]), *steps_of(config["pre_tokenizer"]))
    return any(step["type"] == "ByteLevel" for step in steps)


def added_words(splitting: Config) -> dict[int, str] | None:
    """The spelling of each added token by its id, since the reference counts an added token as a word.

    None if any of those words can take in the spaces around it.
    """
    groups = added_spellings(splitting, normalizer_of(steps_of(splitting["normalizer"])))
    if any(token["lstrip"] or token["rstrip"] for token in splitting["added_tokens"]):
        return None
    return {token["id"]: spelling for group in groups for spelling, token in group.items()}


def words_are_bytes(splitting: Config) -> bool:
    """Whether words are kept as the text's own bytes, and not in the characters that the model sees for them."""
    added = added_words(splitting)
    is_printable = added is not None and all("!" <= char <= "~" for word in added.values() for char in word)
    ends_in_bytes = [step["type"] for step in steps_of(splitting["pre_tokenizer"])][-1:] == ["ByteLevel"]
    return ends_in_bytes and is_printable
