"""Which tokenizers the compiled engine covers: an allow-list, never a resemblance. This does not load Numba."""

from dataclasses import dataclass

from tokenizers.pre_tokenizers import ByteLevel

from tokenmill.tasks.encode.config import Config, steps_of

# These map each character by itself, but for the order of combining marks.
CHARWISE_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFD", "NFKD", "StripAccents"}


class NotCovered(Exception):
    """The message names the part of the tokenizer that has no kernel."""


@dataclass(frozen=True)
class Recipe:
    scanner: str
    prefix_space: bool = False


def recipe_of(config: Config) -> Recipe:
    recipe = _recipe_of_model(config["model"], steps_of(config["pre_tokenizer"]))
    for step in steps_of(config["normalizer"]):
        if step["type"] not in CHARWISE_NORMALIZERS:
            raise NotCovered(f"the {step['type']} normalizer")
    added = config["added_tokens"]
    if any(token["single_word"] for token in added):
        raise NotCovered("single_word added tokens")
    if any(token["rstrip"] for token in added) and any(token["content"][0].isspace() for token in added):
        raise NotCovered("added tokens that strip the space with which others start")
    return recipe


def _recipe_of_model(model: Config, splitters: list[Config]) -> Recipe:
    match model["type"], splitters:
        case "BPE", [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": prefix_space}]:
            for option in ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"):
                if model[option]:
                    raise NotCovered(f"BPE with {option}")
            if model["unk_token"] is not None and not model["vocab"].keys() >= set(ByteLevel.alphabet()):
                raise NotCovered("byte-level BPE with an unknown token for some bytes")
            return Recipe("gpt2", prefix_space)
        case "WordPiece", [{"type": "BertPreTokenizer"}]:
            if model["unk_token"] not in model["vocab"]:
                raise NotCovered("WordPiece with no unknown token")
            return Recipe("bert")
        case "BPE" | "WordPiece", _:
            names = " + ".join(step["type"] for step in splitters)
            raise NotCovered(f"{model['type']} after {f'this {names}' if names else 'no'} pre-tokenizer")
    raise NotCovered(f"{model['type']} models")
