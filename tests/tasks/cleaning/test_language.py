import pytest
from crawls import CHINESE, GERMAN, RUSSIAN, article
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from support import read, write_jsonl

from tokenmill import InputError
from tokenmill.tasks.config.cleaning import LANGUAGES


def test_the_listed_languages_are_the_models():
    assert sorted(LanguageIdentifier.from_model_file(MODEL_FILE).labels) == LANGUAGES


def test_languages_are_found_kept_and_stored(tmp_path):
    texts = [article(0), GERMAN, RUSSIAN, CHINESE, "12 34", f"{article(1, 1)} {GERMAN * 9}"]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert read(source, language="any", keep="language").kept("language") == ["en", "de", "ru", "zh", "und", "de"]
    found = read(source, language="EN, zh")
    assert (found.texts, found.skipped) == ([texts[0], CHINESE], {"language": 4})
    with pytest.raises(InputError, match='pass language="any"'):
        read(source, keep="language")
