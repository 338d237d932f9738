"""The tables of cleaning: the quality filters with their rules, and the languages that can be told apart."""

from typing import NamedTuple

ANY_LANGUAGE = "any"
UNDETERMINED = "und"  # a text with no letters
# The labels of py3langid's model. They stand here so that a setting is checked without loading it.
LANGUAGES = """
ace af am an ar ary arz as az ba bcl be bg bn br bs ca crh cs cy da de dz el en eo es et eu ext fa fi fo fr fuv fy
ga gcf gcr gd gl gom grc gu gug guw ha hbo he hi hr ht hu hy id ig is it ja jv ka kab kik kk km kn ko ku ky la lb
lg lij ln lo lt ltg lv mg mk ml mn mr ms mt my ne nl nn no nso oc om or pa pcm pl ps pt qu ro ru rw sa sdh se si
sk sl sn so sq sr st sv sw ta te tg th tk tl tr tt ug uk ur uz uzs vec vi vo wa wuu xh yo yue zh zu zxx
""".split()  # noqa: SIM905

FILTERS = ("gopher", "c4", "fineweb")  # in the order in which they run
REDACTIONS = ("email", "ip")


class Rule(NamedTuple):
    """A bound on one measure of a document. A share is from 0 to 1."""

    threshold: float
    is_minimum: bool = False
    needs_english: bool = False  # or spaces between the words
    is_share: bool = True


def _count(threshold: int, *, is_minimum: bool = False, needs_english: bool = True) -> Rule:
    return Rule(threshold, is_minimum, needs_english, is_share=False)


# By the reason under which a dropped record is counted. The thresholds are datatrove's, as FineWeb runs it.
RULES = {
    "gopher.duplicate_paragraphs": Rule(0.3),
    "gopher.duplicate_paragraph_chars": Rule(0.2),
    "gopher.duplicate_lines": Rule(0.3),
    "gopher.duplicate_line_chars": Rule(0.2),
    "gopher.top_2gram": Rule(0.2, needs_english=True),
    "gopher.top_3gram": Rule(0.18, needs_english=True),
    "gopher.top_4gram": Rule(0.16, needs_english=True),
    "gopher.duplicate_5grams": Rule(0.15, needs_english=True),
    "gopher.duplicate_6grams": Rule(0.14, needs_english=True),
    "gopher.duplicate_7grams": Rule(0.13, needs_english=True),
    "gopher.duplicate_8grams": Rule(0.12, needs_english=True),
    "gopher.duplicate_9grams": Rule(0.11, needs_english=True),
    "gopher.duplicate_10grams": Rule(0.1, needs_english=True),
    "gopher.too_few_words": _count(50, is_minimum=True),
    "gopher.too_many_words": _count(100_000),
    "gopher.short_words": _count(3, is_minimum=True),
    "gopher.long_words": _count(10),
    "gopher.hashes": Rule(0.1, needs_english=True),
    "gopher.ellipses": Rule(0.1, needs_english=True),
    "gopher.bullet_lines": Rule(0.9),
    "gopher.ellipsis_lines": Rule(0.3),
    "gopher.too_few_letters": Rule(0.8, is_minimum=True, needs_english=True),
    "gopher.too_few_stop_words": _count(2, is_minimum=True),
    "c4.line_words": _count(3, is_minimum=True),  # these two drop a line, and not its document
    "c4.word_length": _count(1000),
    "c4.lorem_ipsum": _count(0, needs_english=False),
    "c4.curly_bracket": _count(0, needs_english=False),
    "c4.too_few_sentences": _count(5, is_minimum=True),
    "fineweb.unpunctuated_lines": Rule(0.12, is_minimum=True, needs_english=True),
    "fineweb.short_lines": Rule(0.67, needs_english=True),
    "fineweb.duplicate_line_chars": Rule(0.01),
    "fineweb.line_breaks": Rule(0.3, needs_english=True),
}
