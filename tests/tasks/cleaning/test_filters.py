"""The quality filters. datatrove is the oracle for the decisions, and spaCy for the words."""

import random
from collections import Counter

import numpy as np
import pytest
from crawls import CHINESE, GERMAN, RUSSIAN, article, sentences
from support import PROSE, read, tricky_texts, write_jsonl

from tokenmill import InputError
from tokenmill.tasks.cleaning import words
from tokenmill.tasks.cleaning.filters import Document, find_broken_rule
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.cleaning import FILTERS, RULES
from tokenmill.tasks.config.groups import CleanSettings

THEIR_NAMES = """
dup_para_frac dup_para_char_frac dup_line_frac dup_line_char_frac top_2_gram top_3_gram top_4_gram
duplicated_5_n_grams duplicated_6_n_grams duplicated_7_n_grams duplicated_8_n_grams duplicated_9_n_grams
duplicated_10_n_grams gopher_short_doc gopher_long_doc gopher_below_avg_threshold gopher_above_avg_threshold
gopher_too_many_hashes gopher_too_many_ellipsis gopher_too_many_bullets gopher_too_many_end_ellipsis
gopher_below_alpha_threshold gopher_enough_stop_words - - lorem_ipsum curly_bracket too_few_sentences
line_punct_ratio short_line_ratio char_dup_ratio list_ratio
"""


def decide(text, filters=FILTERS):
    document = Document(text, True, CleanSettings().thresholds, UNLIMITED)
    return find_broken_rule(document, filters) or ("kept", document.text)


def sweeps(rng):
    """For each rule, a function from a growing number to a document, which crosses the threshold on its way."""

    def filler(count, size=5):
        return ["".join(rng.choices("bcdfghjklpqrvwxz", k=size)) for _ in range(count)]

    def spread(unit, times, count=120):
        chunks = ["the", "of", *filler(count), *[unit] * times]
        rng.shuffle(chunks)
        return " ".join(chunks)

    def lines(*groups, gap="\n"):
        chosen = [line for group in groups for line in group]
        rng.shuffle(chosen)
        return gap.join(chosen)

    def plain(count, form="the {} of."):
        return [form.format(" ".join(filler(8))) for _ in range(count)]

    def repeated(size):
        if size < 5:
            return lambda n: spread(" ".join(filler(size)), n // 2)
        return lambda n: " ".join(
            [
                "the",
                "of",
                *(word for phrase in [filler(size) for _ in range(n // 2)] * 2 for word in (*phrase, *filler(1))),
                *filler(120),
            ]
        )

    return {
        "gopher.duplicate_paragraphs": lambda n: lines(plain(20), ["Yes."] * n, gap="\n\n"),
        "gopher.duplicate_paragraph_chars": lambda n: lines(plain(12), ["x" * 10 * n] * 2, gap="\n\n"),
        "gopher.duplicate_lines": lambda n: lines(plain(20), ["Yes."] * n),
        "gopher.duplicate_line_chars": lambda n: lines(plain(12), ["x" * 10 * n] * 2),
        **{f"gopher.top_{size}gram": repeated(size) for size in range(2, 5)},
        **{f"gopher.duplicate_{size}grams": repeated(size) for size in range(5, 11)},
        "gopher.too_few_words": lambda n: spread("(x),", 2, 30 + n),
        "gopher.short_words": lambda n: " ".join(["the", "of", *filler(60, 2), *filler(n, 6)]),
        "gopher.long_words": lambda n: " ".join(["the", "of", *filler(60, 12), *filler(n, 5)]),
        "gopher.hashes": lambda n: spread("#x", n),
        "gopher.ellipses": lambda n: spread(rng.choice(["x...", "x…"]), n),
        "gopher.bullet_lines": lambda n: lines(plain(2), plain(n, rng.choice([" - the {} of.", "• the {} of."]))),
        "gopher.ellipsis_lines": lambda n: lines(plain(20), plain(n, "the {}... ")),
        "gopher.too_few_letters": lambda n: " ".join([spread("x", 0, 80), *map(str, range(1000, 1000 + n))]),
        "gopher.too_few_stop_words": lambda n: " ".join([*filler(60), "The", *words.STOP_WORDS[: n % 4]]),
        "c4.lorem_ipsum": lambda n: lines(plain(6), [" ".join(["Lorem", "IPSUM", *filler(n % 2)])]),
        "c4.curly_bracket": lambda n: lines(plain(6), [f"a {{ b {'JavaScript' * (n % 2)}", "Our Terms of Use apply."]),
        "c4.too_few_sentences": lambda n: lines(
            plain(n % 3, '"Dr. {}?" So [12] e.g. this[edit]'), plain(2), ["x" * (990 + n % 20) + " is long."]
        ),
        "fineweb.unpunctuated_lines": lambda n: lines(plain(3), plain(n, "the {} of")),
        "fineweb.short_lines": lambda n: lines(plain(8), [f"{word} {'x' * 23}." for word in filler(n)]),
        "fineweb.duplicate_line_chars": lambda n: lines(plain(30), ["x" * n + "."] * 2),
        "fineweb.line_breaks": lambda n: lines(plain(6)) + "\n" * n,
    }


def threshold_documents():
    made = [(rule, make(n)) for rule, make in sweeps(random.Random(0)).items() for n in range(1, 41)]
    long = [f"w{n:x}x" for n in range(100_001)]
    return made + [("gopher.too_many_words", " ".join(["the", "of", *long[:count]])) for count in (99_998, 99_999)]


def test_each_rule_drops_some_documents_near_its_threshold_and_not_all():
    outcomes = {(rule, decide(text, rule.split(".")[:1]) == rule) for rule, text in threshold_documents()}
    assert outcomes == {
        (rule, is_dropped) for rule in RULES.keys() - {"c4.line_words", "c4.word_length"} for is_dropped in (0, 1)
    }


@pytest.mark.services
def test_the_reasons_and_the_kept_text_are_datatroves():
    from datatrove.data import Document as Theirs
    from datatrove.pipeline import filters

    names = dict(zip(THEIR_NAMES.split(), RULES, strict=True))
    steps = {
        "gopher": [filters.GopherRepetitionFilter(), filters.GopherQualityFilter()],
        "c4": [filters.C4QualityFilter(filter_no_terminal_punct=False)],
        "fineweb": [filters.FineWebQualityFilter()],
    }

    def their_decision(text, chosen):
        document = Theirs(text, "")
        results = (step.filter(document) for name in chosen for step in steps[name])
        return next((names[result[1]] for result in results if result is not True), None) or ("kept", document.text)

    cases = [(text, rule.split(".")[:1]) for rule, text in threshold_documents()]
    cases += [(text, FILTERS) for text in [*PROSE[::3], *map(article, range(20))]]
    assert [case for case in cases if decide(*case) != their_decision(*case)] == []


@pytest.mark.services
def test_the_words_are_spacys():
    import spacy

    def split(text):
        cuts = np.zeros(len(text) + 1, np.bool_)
        words.cut_words(words.to_code_points([text]), words.load_char_classes(), words.build_lexicon(), cuts)
        return [part for part in map("".join, np.split(list(text), np.flatnonzero(cuts))) if part]

    theirs, chunks = spacy.blank("en").tokenizer, Counter(" ".join(PROSE).split())
    usual = "don't Can't I'm it’s cannot U.S. e.g., well-known 10km $5 3-4 a/b (see https://a.org/b-c?d=e). me@a-b.org"
    assert [split(chunk) for chunk in usual.split()] == [
        [word.text for word in theirs(chunk)] for chunk in usual.split()
    ]
    differing = sum(count for chunk, count in chunks.items() if split(chunk) != [word.text for word in theirs(chunk)])
    assert differing < chunks.total() / 1000


def test_any_text_gets_a_decision():
    for text in [*tricky_texts(0, 2000), "", " ", "\n", "." * 100_000, "@" * 100_000, "(" * 100_000, "a." * 50_000]:
        assert [decide(text, [name]) in RULES for name in FILTERS[:2]] == [True, True] or len(text) > 20
        assert decide(text, ["fineweb"]) in (*RULES, ("kept", text))


@pytest.fixture
def cleaned(tmp_path):
    return lambda *texts, **options: read(write_jsonl(tmp_path / "a.jsonl", [{"text": t} for t in texts]), **options)


def test_the_rules_that_need_english_spare_other_scripts_and_identified_languages(cleaned):
    manual = f"{CHINESE}\n请运行 apt install tokenmill --yes 命令。\n标题"
    assert cleaned(RUSSIAN, manual, "ภาษาไทยไม่มีช่องว่าง", filter=FILTERS).skipped == {}
    assert cleaned(GERMAN, filter=FILTERS).skipped == {"gopher.too_few_stop_words": 1}
    assert cleaned(GERMAN, filter=FILTERS, language="de").texts == [GERMAN]
    assert cleaned(f"{CHINESE}\n" * 5, f"{RUSSIAN} {{", filter=FILTERS).skipped == {
        "gopher.duplicate_lines": 1,
        "c4.curly_bracket": 1,
    }


def test_c4_removes_lines_also_from_a_template(cleaned):
    text = f"Menu\n{article(0)}[3]\nPlease enable JavaScript to go on.\nSee our privacy policy here."
    assert cleaned(text, filter="c4").texts == [article(0)]
    assert cleaned(text, filter="c4", text="A title of words\n{text}").texts == [f"A title of words\n{article(0)}"]


def test_a_threshold_can_be_moved_or_turned_off(cleaned):
    short = sentences()[0] + " It has to be of use."
    assert cleaned(short, filter="gopher").skipped == {"gopher.too_few_words": 1}
    loose = {f"top_{n}gram": None for n in (2, 3, 4)}
    assert cleaned(short, filter="Gopher", filter_option={"too_few_words": 5, **loose}).texts == [short]
    assert cleaned(article(0), filter="gopher", filter_option="gopher.too_many_words=60").texts == []
    assert cleaned(f"{article(0)} {{", filter="c4", filter_option="curly_bracket=off").skipped == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": "gofer"}, "no filter 'gofer'; choose from gopher, c4, fineweb"),
        ({"language": "en,english"}, "no language 'english'; give any, or some of: ace af"),
        ({"redact": "phone"}, "choose from email, ip"),
        ({"filter": "gopher", "filter_option": "gopher.few_words=1"}, "did you mean 'gopher.too_few_words'"),
        ({"filter": "gopher", "filter_option": "duplicate_line_chars=0"}, "name one of gopher.dup"),
        ({"filter": "gopher", "filter_option": "hashes=10"}, "a share from 0 to 1"),
        ({"filter": "gopher", "filter_option": "short_lines=0.5"}, "a rule of fineweb, which `filter` does not name"),
        ({"filter": "c4", "text_pair": "text"}, "c4 removes lines"),
        ({"filter": "gopher", "ids": "text"}, "no text to clean"),
    ],
)
def test_a_wrong_setting_names_its_remedy(cleaned, options, message):
    with pytest.raises(InputError, match=message):
        cleaned("text", **options)
