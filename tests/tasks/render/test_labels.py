import unicodedata

import pyarrow as pa
import pytest

from tokenmill import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.render.labels import build_label_encoder, scan_labels


def labels(*names):
    return build_label_encoder(Settings.parse({"label": "score"}), scan_labels([pa.array(names)]))


@pytest.mark.parametrize("names", [("3,5", "4,0"), ("3", "-0,25"), ("1.234,5", "2"), ("1,234.5", "0.5")])
def test_scores_with_commas_are_not_numbered_as_classes(names):
    with pytest.raises(InputError, match="label='score' holds numbers with a decimal comma.*Write them as 3.5"):
        labels(*names)


@pytest.mark.parametrize(
    "names", [("0.5", "4", "n/a"), ("\uff13.\uff15", "1"), ("5%", "10%"), ("3,5", "4,0", "n/a"), ("$3", "4")]
)
def test_scores_with_a_few_other_values_are_not_numbered_as_classes(names):
    with pytest.raises(InputError, match="holds scores such as .*If all are classes, list them in `classes`"):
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


@pytest.mark.filterwarnings("ignore:The dataset has no rows")
@pytest.mark.parametrize(
    ("content", "settings", "written"),
    [
        ('{"text": "w1", "y": 0}\n{"text": "w2", "y": 1}\n{"text": "w3", "y": -1}', {"format": "jsonl"}, [0, 1, -1]),
        ("text,y\nw1,0.0\nw2,1.0\nw3,-1.0", {"format": "csv"}, [0, 1, -1]),
        ("text\ty\nw1\t -1\nw2\t-1", {"format": "tsv"}, [-1, -1]),
        ("text,y\nw1,no\nw2,yes\nw3,-1", {"format": "csv"}, [1, 2, 0]),
        ("text,y\nw1,3\nw2,-999", {"format": "csv"}, [3, -999]),
    ],
)
def test_a_label_that_may_mean_unlabelled_is_warned_of(run, tmp_path, content, settings, written):
    (source := tmp_path / "in").write_text(content)
    value = min(-1, *written)
    with pytest.warns(UserWarning, match=f"The label {value} often means unlabelled"):
        assert run(source, label="y", **settings)["labels"] == written
    is_named = "yes" in content
    filtered = run(source, label="y", where=f"y != {value}", overwrite=True, **settings)
    assert filtered["labels"] == ([0, 1] if is_named else [label for label in written if label >= 0])


def test_a_word_label_that_may_mean_unlabelled_is_warned_of(run):
    with pytest.warns(UserWarning, match="The label -1 often means unlabelled"):
        run({"words": [["w1", "w2", "w3"]], "tags": [[0, -1, -100]]}, words="words", word_labels="tags")


@pytest.mark.parametrize("names", [("0", "1", "-100"), ("-2", "-1", "0", "1"), ("-1", "0.5"), ("0", "1")])
def test_scales_and_ignored_labels_are_not_taken_for_unlabelled(names):
    assert labels(*names).warnings == []
