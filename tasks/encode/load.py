"""Save any tokenizer the user names as the two files that the rest of tokenmill reads, and `AutoTokenizer` too."""

import copy
import hashlib
import os
import pickle
import tempfile
from collections.abc import Container, Mapping
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer
from tokenizers.implementations import BaseTokenizer

from tokenmill.tasks.common.errors import InputError, NeedsOwnProcess, TokenmillError, tokenizer_errors
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.encode.cache import cache_folder
from tokenmill.tasks.io.files import filesystem, is_local, redact_credentials, storage_errors

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
TARGET_FILE = "target.json"  # a target's language and the ids around it. It is no part of the saved tokenizer.
COMPANION_FILES = (CONFIG_FILE, "config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
SAVED_ATTRIBUTES = (
    *("model_input_names", "model_max_length", "split_special_tokens"),
    *("chat_template", "sanitize_control_tokens", "chat_control_tokens"),
)
# What only `--extend` keeps. It is apart from CONFIG_FILE, whose hash the outputs record.
EXTENDING_FILE = "extending.json"
KEPT_BY_EXTENDING = ("padding_side", "truncation_side", "extra_special_tokens")
REMEDY = "Give a Hub name, a folder from save_pretrained, or a tokenizer.json."
# A bare tokenizer.json names no roles.
USUAL_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "eos_token": ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
    "bos_token": ("<s>", "<bos>", "[BOS]", "<|startoftext|>", "<|begin_of_text|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<cls>"),
    "sep_token": ("[SEP]", "<sep>"),
    "mask_token": ("[MASK]", "<mask>"),
}

CACHE_FORMAT = 3  # raise it when the remembered files change, since the cache outlives an upgrade
MOST_CACHED_BYTES = 256 * MB  # of all the entries. Those that were used longest ago go first.
HUB_FILES = ("tokenizer_config.json", "config.json")  # every tokenizer on the Hub has one of them

Files = dict[str, bytes]


def guess_special_token(role: str, specials: Container[str]) -> str | None:
    """The special token that has a usual spelling for this role, or None unless there is exactly one."""
    usual = [token for token in USUAL_SPELLINGS[role] if token in specials]
    return usual[0] if len(usual) == 1 else None


def get_tokenizer_name(tokenizer: Any) -> str | None:
    """The name or path by which a tokenizer was given, or None if it was given as an object."""
    return os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None


def save_tokenizer_object(tokenizer: Any, folder: Path, *, with_target: bool = False) -> None:
    """Save a `tokenizers.Tokenizer` or a transformers tokenizer, and leave it as it is."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer | BaseTokenizer):  # the latter is ByteLevelBPETokenizer and its kin
        raise InputError(
            f"The tokenizer is a {type(tokenizer).__name__}, which has no `tokenizers` backend.",
            "Pass a fast tokenizer or a tokenizers.Tokenizer, or convert this one to a tokenizer.json.",
        )
    with tokenizer_errors("The tokenizer cannot be sent to workers: {}.", "Use only built-in steps."):
        saved = backend.to_str()
    (folder / TOKENIZER_FILE).write_text(saved, encoding="utf-8")
    roles = {
        role: str(token)
        for role, token in getattr(tokenizer, "special_tokens_map", {}).items()
        if role.endswith("_token")
    }
    extras = {name: value for name in SAVED_ATTRIBUTES if (value := getattr(tokenizer, name, None))}
    if extras.get("model_max_length", 0) >= 2**63:  # how transformers spells "none"
        del extras["model_max_length"]
    # transformers sets the backend's flag anew on each call, so there it only tells of the last call.
    if getattr(tokenizer, "split_special_tokens", getattr(backend, "encode_special_tokens", False)):
        extras["split_special_tokens"] = True
    (folder / CONFIG_FILE).write_bytes(orjson.dumps(roles | extras))
    kept = {name: value for name in KEPT_BY_EXTENDING if (value := getattr(tokenizer, name, None))}
    (folder / EXTENDING_FILE).write_bytes(orjson.dumps(kept))
    (folder / TARGET_FILE).unlink(missing_ok=True)
    if with_target and hasattr(tokenizer, "tgt_lang"):
        target = {"around": _find_target_special_tokens(copy.deepcopy(tokenizer)), "tgt_lang": str(tokenizer.tgt_lang)}
        (folder / TARGET_FILE).write_bytes(orjson.dumps(target))


def _find_target_special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Find the ids that a tokenizer for translation, such as NLLB's, puts around a target. This changes its state."""
    if tokenizer.tgt_lang is None:
        raise InputError(
            "--target needs this tokenizer's target language.", "Load it with tgt_lang=, and pass or save that."
        )
    target = tokenizer(text_target="a", return_special_tokens_mask=True)
    ids, is_special = target["input_ids"], target["special_tokens_mask"]
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]


def save_named_tokenizer(
    name: str,
    folder: Path,
    options: Mapping[str, Any],
    flag: str = "--tokenizer",
    *,
    with_target: bool = False,
    is_driver: bool = False,
) -> None:
    """Save the tokenizer of a Hub name, a folder or a file.

    That can take transformers, which keeps hundreds of MB. If so, `is_driver` raises NeedsOwnProcess instead.
    """
    url = name.removeprefix("file://")
    if is_driver and not is_local(url):
        raise NeedsOwnProcess
    path, name = (
        Path(url).expanduser() if is_local(url) else _download_tokenizer(url, options, folder),
        redact_credentials(name),
    )
    if path.is_file():
        with tokenizer_errors("not a tokenizer.json that we can read ({}).", REMEDY, f"{flag} {name}"):
            tokenizer = Tokenizer.from_file(str(path))
        save_tokenizer_object(tokenizer, folder)
        return
    pretrained = _resolve_pretrained_name(name, path, flag)
    if files := read_cached_tokenizer(pretrained, with_target):
        (folder / TARGET_FILE).unlink(missing_ok=True)
        for file, content in files.items():
            (folder / file).write_bytes(content)
    elif is_driver:
        raise NeedsOwnProcess
    else:
        _save_pretrained(pretrained, folder, flag, with_target=with_target, may_remember=is_local(url))


def _resolve_pretrained_name(name: str, path: Path, flag: str) -> str:
    """What to give `AutoTokenizer`: a folder or a Hub name."""
    if (saved := path / ".tokenmill/tokenizer").is_dir():
        return str(saved)
    if (path / ".tokenmill").is_dir() and not (path / TOKENIZER_FILE).exists():
        raise InputError(
            f"it has no {TOKENIZER_FILE}.", "If its training has stopped, rerun that first.", place=f"{flag} {name}"
        )
    if path.is_dir():
        return str(path)
    if name.endswith(".json") or name.startswith((".", "/", "~")):
        raise InputError("there is no such file or folder.", REMEDY, place=f"{flag} {name}")
    return name


def _save_pretrained(name: str, folder: Path, flag: str, *, with_target: bool, may_remember: bool) -> None:
    # A folder could change while it is being read.
    before = fingerprint_tokenizer(name) if os.path.isdir(name) else None
    save_tokenizer_object(_load_auto_tokenizer(name, flag), folder, with_target=with_target)
    if may_remember:
        paths = (folder / file for file in (TOKENIZER_FILE, CONFIG_FILE, EXTENDING_FILE, TARGET_FILE))
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
        cache_tokenizer(name, with_target, before or fingerprint_tokenizer(name), files)


def _download_tokenizer(url: str, options: Mapping[str, Any], folder: Path) -> Path:
    """A copy of a tokenizer.json, or of those files of a folder that a tokenizer is made from."""
    local = Path(tempfile.mkdtemp(dir=folder))
    with storage_errors(url):
        system, path = filesystem(url.rstrip("/"), options)
        if system.isfile(path):
            (local / TOKENIZER_FILE).write_bytes(system.cat_file(path))
            return local / TOKENIZER_FILE
        (local / TOKENIZER_FILE).write_bytes(system.cat_file(f"{path}/{TOKENIZER_FILE}"))
        for name in (name for name in COMPANION_FILES if system.isfile(f"{path}/{name}")):
            (local / name).write_bytes(system.cat_file(f"{path}/{name}"))
    return local


def _load_auto_tokenizer(name: str, flag: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        with tokenizer_errors("it could not be loaded ({}).", REMEDY, f"{flag} {name}"):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except InputError as error:
        if outage := _describe_hub_outage(error.__context__):
            remedy = "Rerun later, or give a folder from save_pretrained."
            raise TokenmillError(f"the Hugging Face Hub {outage}.", remedy, place=f"{flag} {name}") from None
        raise
    # From a folder with a model's config and no vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError("it holds no vocabulary.", REMEDY, place=f"{flag} {name}")
    return tokenizer


def _describe_hub_outage(error: BaseException | None) -> str | None:
    """Describe the Hub's failure, if a temporary one caused this error. transformers raises only OSError."""
    while error:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            if status == HTTPStatus.TOO_MANY_REQUESTS:
                return f"is limiting requests (HTTP {status})"
            is_down = status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR
            return f"is not available (HTTP {status})" if is_down else None
        # By name, since releases of huggingface_hub use different packages for HTTP.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            return f"cannot be reached ({type(error).__name__})"
        error = error.__cause__
    return None


def read_cached_tokenizer(name: str, with_target: bool) -> Files | None:
    """Return the cached files of a tokenizer, unless its folder or its Hub repository has changed since.

    They are cached because importing transformers takes longer than a small run.
    """
    entry = _cache_entry_path(name, with_target)
    with suppress(Exception):  # whatever is wrong, loading the tokenizer anew will overcome it or explain it
        fingerprint, files = pickle.loads(entry.read_bytes())
        if fingerprint == fingerprint_tokenizer(name, asks_hub=True):
            entry.touch()
            return dict(files)
    return None


def cache_tokenizer(name: str, with_target: bool, fingerprint: object, files: Files) -> None:
    """Cache the files of a tokenizer that has just been loaded, if there is a fingerprint to check them by."""
    if fingerprint is None:
        return
    entry = _cache_entry_path(name, with_target)
    with suppress(OSError):
        entry.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as draft:
            pickle.dump((fingerprint, files), draft)
        os.replace(draft.name, entry)
        _evict_least_recently_used(entry.parent)


def fingerprint_tokenizer(name: str, *, asks_hub: bool = False) -> object:
    """What changes when the tokenizer does: the sizes and times of a folder's files, or a repository's commit."""
    if os.path.isdir(name):
        paths = sorted([*Path(name).glob("*"), *Path(name).glob("additional_chat_templates/*")])
        return [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in paths if path.is_file()]
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for file in HUB_FILES:
        if isinstance(cached := try_to_load_from_cache(name, file), str):  # the path holds the commit
            return hf_hub_download(name, file) if asks_hub else cached
    return None


def _cache_entry_path(name: str, with_target: bool) -> Path:
    place = os.path.abspath(name) if os.path.isdir(name) else name
    key = hashlib.sha256(repr((CACHE_FORMAT, place, with_target, version("transformers"))).encode()).hexdigest()
    return cache_folder() / "tokenizers" / key[:32]


def _evict_least_recently_used(folder: Path) -> None:
    kept_bytes = 0
    for entry in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        kept_bytes += entry.stat().st_size
        if kept_bytes > MOST_CACHED_BYTES:
            entry.unlink()
