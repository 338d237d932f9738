"""Check a tokenizer against the settings, choose its chat template, save it as the run will use it, and compile."""

import hashlib
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from tokenmill.tasks.chat.conversation import ASSISTANT, BadChat, Chat, Message
from tokenmill.tasks.chat.frame import QUESTION
from tokenmill.tasks.chat.marks import TAG
from tokenmill.tasks.chat.render_process import stop_render_process
from tokenmill.tasks.chat.template import PROBE, ChatTemplateSource
from tokenmill.tasks.common.errors import InputError, NeedsOwnProcess, quote_names
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.cache import compiling_notice, is_compiled
from tokenmill.tasks.encode.compiled.recipe import choose_engine, describe_needed_kernels, plan_encoding_stages
from tokenmill.tasks.encode.config import TokenizerJson, choose_id_dtype, flatten_steps, has_byte_level, read_vocab
from tokenmill.tasks.encode.cutter import had_unsafe_cuts
from tokenmill.tasks.encode.load import (
    CONFIG_FILE,
    TARGET_FILE,
    TOKENIZER_FILE,
    guess_special_token,
    save_named_tokenizer,
)
from tokenmill.tasks.encode.reference import build_normalizer, build_pre_tokenizer, find_tokens_normalized_away
from tokenmill.tasks.encode.tokenizer_info import (
    ENTRY_BYTES,
    NO_ENGINE,
    OTHER_ENTRY_BYTES,
    Template,
    TokenizerInfo,
    build_template_around,
    read_template,
)
from tokenmill.tasks.io.files import absolute_url, filesystem, redact_credentials, storage_errors
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.shape.columns import Objective

DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE = "default", "tool_use"  # among a tokenizer's named templates
PINNED_DATE = date(2026, 1, 1)  # today's would give other bytes tomorrow
BRACKETED = re.compile(r"[<\[◁].+[>\]▷]")


def prepare_tokenizer(
    name: str | None,
    folder: Path,
    settings: Settings,
    renderer: Renderer,
    say: Callable[[str], None],
    *,
    is_driver: bool = False,
    reference_room: int = 0,
) -> TokenizerInfo:
    """Leave the tokenizer's final files in `folder`, where an object's were saved already, and compile for it.

    Under `is_driver` it raises NeedsOwnProcess where it would import transformers or compile. A tokenizer that takes
    less than `reference_room` bytes on the reference engine runs on that, and does not wait for its kernels to compile.
    """
    if name is not None:
        with_target = renderer.objective is Objective.TARGET
        save_named_tokenizer(name, folder, settings.run.storage_option, with_target=with_target, is_driver=is_driver)
    config = orjson.loads((folder / TOKENIZER_FILE).read_bytes())
    extras = orjson.loads((folder / CONFIG_FILE).read_bytes())
    model, shape = config["model"], settings.shape
    if model.get("dropout"):
        raise InputError("The tokenizer has BPE dropout, so its ids are random.", "Set its model's dropout to None.")
    vocab = read_vocab(config)
    if not model["vocab"]:
        raise InputError("The tokenizer has no vocabulary.", "Train it first.")

    _check_added_tokens(config)
    unspaced_digest = None
    if "words" in settings.renderers and (spaced := add_prefix_space(config)) != config:
        unspaced_digest, config = hashlib.sha256(_serialize_config(config)).hexdigest(), spaced
    specials = {token["content"]: token["id"] for token in config["added_tokens"] if token["special"]}
    if config["padding"] and config["padding"]["pad_token"] in vocab:
        extras.setdefault("pad_token", config["padding"]["pad_token"])
    pad, eos = (
        _resolve_special_token(role, getattr(shape, role), extras, specials, vocab)
        for role in ("pad_token", "eos_token")
    )
    unknown = model["vocab"][model["unk_id"]][0] if model.get("unk_id") is not None else model.get("unk_token")
    split_special = extras["split_special_tokens"] = shape.split_special_tokens or "split_special_tokens" in extras

    chat = choose_chat_template(settings, extras, config["added_tokens"]) if renderer.side else None
    if settings.tuning.trust_special_tokens:
        extras.pop("sanitize_control_tokens", None)
    if chat and settings.tuning.chat_template:
        extras["chat_template"] = chat.text  # so that the saved tokenizer prompts a model as it was trained

    # Ids that are given have their special tokens already.
    adds_special = not shape.no_special_tokens and not renderer.gives_ids
    template = read_template(config, pair=renderer.is_pair, special_tokens=adds_special)
    if renderer.gives_ids:
        engine, reason = NO_ENGINE, None
    else:
        engine, reason = choose_engine(partial(plan_encoding_stages, config), settings.run.engine)
    is_aligned = renderer.objective is Objective.MASKED or not {"offsets", "word_ids"}.isdisjoint(shape.emit)
    reference_bytes = len(model["vocab"]) * ENTRY_BYTES.get(model["type"], OTHER_ENTRY_BYTES)
    if engine == "compiled" and not is_compiled(describe_needed_kernels(config, is_aligned=is_aligned)):
        if reference_bytes < reference_room:
            engine, reason = "reference", "the input is small, and would be done before the kernels had been compiled"
        elif is_driver:
            raise NeedsOwnProcess
        else:
            _compile_kernels(config, say, is_aligned=is_aligned)

    saved = _serialize_config(config)
    (folder / TOKENIZER_FILE).write_bytes(saved)
    # The generic class takes tokenizer.json as it is. A model's own class would rebuild parts of it.
    extras["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / CONFIG_FILE).write_bytes(orjson.dumps(extras, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS))
    largest = max(*vocab.values(), *(slot.token_id for slot in template))
    target = orjson.loads((folder / TARGET_FILE).read_bytes()) if (folder / TARGET_FILE).exists() else {}
    facts = TokenizerInfo(
        digest=hashlib.sha256(saved).hexdigest(),
        vocab_size=largest + 1,
        dtype=choose_id_dtype([largest]),
        template=template,
        pad_id=vocab.get(pad or ""),
        eos_id=vocab.get(eos or ""),
        appended_eos_id=vocab.get(eos or "") if settings.appends_eos else None,
        lacks_eos=settings.appends_eos and eos not in vocab,
        special_ids=tuple(token_id for token, token_id in specials.items() if token != unknown),
        unknown=(unknown, vocab[unknown]) if unknown in vocab else None,
        split_special=split_special,
        engine=engine,
        engine_reason=reason,
        reference_bytes=reference_bytes,
        is_corrected=renderer.objective is Objective.WORD_LABELS
        or (not renderer.gives_ids and had_wrong_ids_in_old_release(config)),
        unspaced_digest=unspaced_digest,
        is_aligned=is_aligned,
        target_template=_target_template(config, target, special_tokens=adds_special)
        if renderer.objective is Objective.TARGET
        else None,
        tgt_lang=target.get("tgt_lang"),
        chat=chat,
    )
    if "chat" in settings.renderers or settings.tuning.chat_template or settings.tuning.system:
        return _try_chat_template(facts, vocab)
    return facts


def _try_chat_template(facts: TokenizerInfo, vocab: Container[str]) -> TokenizerInfo:
    """Add what rendering a question and its answer shows. Raises InputError if the template is missing or broken."""
    try:
        [outcome] = facts.chat_renderer().render_examples([Chat([QUESTION, Message(ASSISTANT, PROBE)])], "last")
    finally:
        stop_render_process()
    if isinstance(outcome, BadChat):
        return facts
    text, spans = outcome[0].text, outcome[0].spans
    missing = tuple(tag for tag in dict.fromkeys(re.findall(TAG, text)) if tag not in vocab)
    ending = "".join(text[start:end] for start, end in spans).rpartition(PROBE)[2]
    return replace(facts, missing_tags=missing, leaves_answers_open=not re.search(TAG, ending))


def _serialize_config(config: TokenizerJson) -> bytes:
    return orjson.dumps({**config, "truncation": None, "padding": None})


def _target_template(config: TokenizerJson, target: TokenizerJson, *, special_tokens: bool) -> Template:
    if special_tokens and target:
        return build_template_around(*target["around"])
    return read_template(config, pair=False, special_tokens=special_tokens)


def had_wrong_ids_in_old_release(config: TokenizerJson) -> bool:
    """Whether an earlier release could encode wrongly with this tokenizer, so that its work is not to be reused."""
    return had_unsafe_cuts(config) or bool(find_tokens_normalized_away(config))


def _check_added_tokens(config: TokenizerJson) -> None:
    normalize, seen = build_normalizer(flatten_steps(config["normalizer"])).normalize_str, dict[str, str]()
    for token in (token["content"] for token in config["added_tokens"] if token["normalized"]):
        if (spelling := normalize(token)) and (other := seen.setdefault(spelling, token)) != token:
            raise InputError(
                f"The added tokens {other!r} and {token!r} normalize to the same text, so which id it gets is random.",
                "Remove one of them.",
            )
    if seen and (vanishing := find_tokens_normalized_away(config)):
        raise InputError(
            f"The added token {vanishing[0]!a} normalizes to nothing. Beside other added tokens that are normalized, "
            "that makes `tokenizers` allocate memory without end on some texts.",
            "Remove that token.",
        )


def _resolve_special_token(
    role: str, given: str | None, extras: dict[str, Any], specials: dict[str, int], vocab: dict[str, int]
) -> str | None:
    if given is not None and given not in vocab:
        names = ", ".join(map(repr, list(specials)[:10])) or "none"
        raise InputError(f"--{role.replace('_', '-')} {given!r} is not in the vocabulary. Its special tokens: {names}.")
    token: str | None = given or extras.get(role) or guess_special_token(role, specials)
    if token in specials:  # transformers would turn any other token with a role into an added one
        extras[role] = token
    return token


def _compile_kernels(config: TokenizerJson, say: Callable[[str], None], *, is_aligned: bool) -> None:
    """Fill this machine's cache, so that no worker has to compile or probe."""
    from tokenmill.tasks.encode.compiled.engine import CompiledEngine

    say(compiling_notice("this kind of tokenizer"))
    CompiledEngine(config, is_aligned=is_aligned)


def add_prefix_space(config: TokenizerJson) -> dict[str, Any]:
    """A parsed `tokenizer.json` that starts each text with a space, if the given one would glue words together.

    For GPT-2 and RoBERTa, that is what transformers makes with `add_prefix_space=True`.
    """
    if not (has_byte_level(config) or config["model"].get("byte_fallback")) or not _loses_word_spaces(config):
        return dict(config)
    splitter, processor = config["pre_tokenizer"], config["post_processor"]
    if splitter and splitter["type"] == "ByteLevel":
        if processor and "add_prefix_space" in processor:  # it trims the offsets by that
            processor = processor | {"add_prefix_space": True}
        return {**config, "pre_tokenizer": splitter | {"add_prefix_space": True}, "post_processor": processor}
    # After a Split, ByteLevel's own option would put a space before every piece of a word, as in " don 't".
    space = build_normalizer(flatten_steps(config["normalizer"])).normalize_str("a b")[
        -2
    ]  # Gemma has made it a ▁ by then
    prefix = {"type": "Metaspace", "replacement": space, "prepend_scheme": "always", "split": False}
    return {**config, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [prefix, *flatten_steps(splitter)]}}


def _loses_word_spaces(config: TokenizerJson) -> bool:
    """Whether the model gets the space between two words of a text, and none if each word comes by itself."""
    normalizer = build_normalizer(flatten_steps(config["normalizer"]))
    splitter = build_pre_tokenizer(flatten_steps(config["pre_tokenizer"]))

    def spell(text: str) -> str:
        return "".join(piece for piece, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))

    return spell("a b") != spell("a") + spell("b")


def choose_chat_template(
    settings: Settings, tokenizer_config: Mapping[str, Any], added_tokens: Sequence[Mapping[str, Any]]
) -> ChatTemplateSource | None:
    """The template that `--chat-template` names, or else the tokenizer's. None if it has none."""
    chosen = settings.tuning
    own = tokenizer_config.get("chat_template") or {}
    named = {DEFAULT_TEMPLATE: own} if isinstance(own, str) else own
    name = chosen.chat_template or DEFAULT_TEMPLATE
    if name in named:
        text = named[name]
        text_for_tools = named.get(TOOL_USE_TEMPLATE, text) if name == DEFAULT_TEMPLATE else text
    elif name != DEFAULT_TEMPLATE:
        text = text_for_tools = _read_template_file(name, settings.run.storage_option)
    elif named:
        raise InputError(
            f"The tokenizer has the chat templates {quote_names(named)}.", "Name one with --chat-template."
        )
    else:
        return None
    tokens = sorted((role, token) for role, token in tokenizer_config.items() if role.endswith("_token"))
    wraps_texts = chosen.chat_template is not None and "chat" not in settings.renderers
    source = ChatTemplateSource(
        redact_credentials(name), text, text_for_tools, tuple(tokens), chosen.chat_date or PINNED_DATE, wraps_texts
    )
    if chosen.trust_special_tokens:
        return source
    control_tokens = _find_control_tokens(added_tokens, tokenizer_config.get("chat_control_tokens"), source)
    return replace(
        source, control_tokens=control_tokens, escapes_all_roles="sanitize_control_tokens" in tokenizer_config
    )


def _find_control_tokens(
    added_tokens: Sequence[Mapping[str, Any]], listed: Sequence[str] | None, source: ChatTemplateSource
) -> tuple[str, ...]:
    """List the special tokens, and the added ones that are `listed` or else in the template, as transformers does."""

    def is_control(token: str) -> bool:
        if listed is not None:
            return token in listed
        return bool(BRACKETED.fullmatch(token)) and (token in source.text or token in source.text_for_tools)

    return tuple(token["content"] for token in added_tokens if token["special"] or is_control(token["content"]))


def _read_template_file(name: str, options: Mapping[str, Any]) -> str:
    if "{%" in name or "{{" in name:
        raise InputError(
            "--chat-template takes a file, and was given a template's text.", "Save it, and name the file."
        )
    with storage_errors(url := absolute_url(name)):
        system, path = filesystem(url, options)
        try:
            text: str = system.read_text(path, encoding="utf-8-sig")
        except UnicodeError:
            raise InputError(
                f"--chat-template {redact_credentials(name)} is not UTF-8 text.", "Save it as that."
            ) from None
    if "messages" not in text or name.endswith(".json"):
        raise InputError(
            f"--chat-template {redact_credentials(name)} is no Jinja template of `messages`.", "Name a .jinja file."
        )
    return text
