"""The recipes that `--preset` names, as tokenizers with special tokens and no vocabulary."""

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from tokenmill.tasks.encode.config import SPLIT_PATTERNS


def gpt2() -> Tokenizer:
    """GPT-2's recipe: byte-level BPE, with `<|endoftext|>`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def llama3() -> Tokenizer:
    """Llama 3's recipe: byte-level BPE with its split pattern, and `<|begin_of_text|>` before each text."""
    tokenizer, bos = Tokenizer(models.BPE(ignore_merges=True)), "<|begin_of_text|>"
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERNS["llama3"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    template = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", [(bos, 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    tokenizer.add_special_tokens([bos, "<|end_of_text|>"])
    return tokenizer


def bert() -> Tokenizer:
    """Uncased BERT's recipe: WordPiece, with `[CLS]` and `[SEP]` around each text."""
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    return tokenizer


def unigram() -> Tokenizer:
    """SentencePiece's recipe: Unigram over NFKC text with marked spaces, and `</s>` after each text."""
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0)], 0, False))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(r"\s+"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 2)])
    tokenizer.add_special_tokens(["<unk>", "<pad>", "</s>"])
    return tokenizer


PRESETS = {"gpt2": gpt2, "llama3": llama3, "bert": bert, "unigram": unigram}
