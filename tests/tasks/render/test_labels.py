import unicodedata

import pyarrow as pa
import pytest

from tokenmill import InputError
from tokenmill.tasks.render.labels import labels_of, labels_seen
from tokenmill.tasks.settings import Settings


def labels(*names):
    return labels_of(Settings.parse({"label": "score"}), labels_seen([pa.array(names)]))


@pytest.mark.parametrize("names", [("3,5", "4,0"), ("3", "-0,25"), ("1.234,5", "2"), ("1,234.5", "0.5")])
def test_scores_with_commas_are_not_numbered_as_classes(names):
    with pytest.raises(InputError, match="--label 'score' holds numbers with a decimal comma.*Write them as 3.5"):
        labels(*names)


@pytest.mark.parametrize(
    "names", [("0.5", "4", "n/a"), ("\uff13.\uff15", "1"), ("5%", "10%"), ("3,5", "4,0", "n/a"), ("$3", "4")]
)
def test_scores_with_a_few_other_values_are_not_numbered_as_classes(names):
    with pytest.raises(InputError, match="holds scores such as .*If all are classes, list them in --classes"):
        labels(*names)


@pytest.mark.parametrize("names", [("\u22121", "1"), ("1", "2", "other")])
def test_other_numbers_that_become_classes_are_reported(names):
    [warning] = labels(*names).warnings
    assert "taken for names and renumbered" in warning


def test_composed_and_decomposed_names_are_reported():
    [warning] = labels("tea", *(unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))).warnings
    assert r"'cafe\u0301', 'caf\xe9'" in warning


def test_plain_classes_and_scores_pass_without_a_word():
    assert (labels("b,c", "a").classes, labels("b,c", "a").warnings) == (("a", "b,c"), [])
    assert (labels("3.5", "4").dtype, labels("3.5", "4").warnings) == ("float32", [])
