"""Inputs that overlap the output, or each other, under another name."""

import pytest
from support import files_under, read

from tokenmill import InputError
from tokenmill.tasks.io.files import absolute_url, is_within


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Make files that hold their own names, and links, in the working folder."""
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name, _, target in (name.partition(" -> ") for name in names):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(tmp_path / target) if target else path.write_text(name)

    return make


@pytest.mark.parametrize(
    ("source", "output"),
    [("a", "a"), ("b", "a"), ("a", "b"), ("a/", "x/../a/"), ("file://{}/b", "a"), ("deep/../..", "a"), ("b/*", "a")],
)
def test_an_input_that_is_the_output_is_refused(make, tmp_path, source, output):
    make("a/sub/sub/1.txt", "b -> a", "deep -> a/sub/sub")
    with pytest.raises(InputError, match="are the same folder. Choose another `output`"):
        read(source.format(tmp_path), spool=output)


@pytest.mark.parametrize("source", ["b/sub", "b/sub/1.txt", "file.txt", "b/sub/*.txt"])
def test_an_input_inside_the_output_is_refused(make, source):
    make("a/sub/1.txt", "b -> a", "file.txt -> a/sub/1.txt")
    with pytest.raises(InputError, match="inside the output folder"):
        read(source, spool="a")


@pytest.mark.parametrize("source", ["in", "in/**/*.txt"])
@pytest.mark.parametrize("link", ["in/link.txt -> a/sub/1.txt", "in/link -> a", "in/link -> a/sub"])
def test_a_link_from_an_input_into_the_output_is_refused(make, source, link):
    make("a/sub/1.txt", "in/2.txt", link)
    with pytest.raises(InputError, match=r"in/link(.txt)? is a link into the output folder"):
        read(source, spool="a")


@pytest.mark.parametrize(("source", "output"), [("link", "in/out"), ("in", "link/out"), ("link/**/*.txt", "in/out")])
@pytest.mark.parametrize("shard", [["in/out/part.txt"], ["far/part.txt", "in/out -> far"]])
def test_an_output_inside_an_input_is_not_read(make, source, output, shard):
    make("in/1.txt", "link -> in", *shard)
    found = read(source, spool=output)
    assert (found.texts, found.notes) == (["in/1.txt"], [])


def test_runs_neither_read_nor_remove_a_dataset_through_a_link(make, run):
    make("in/1.txt", "link -> in", "b -> in/out")
    assert [len(run("link", output="in/out", keep="text")) for _ in range(2)] == [1, 1]
    before = files_under("in")
    for source, output in (("b", "in/out"), ("in/out", "b")):
        with pytest.raises(InputError, match="same folder"):
            run(source, output=output, overwrite=True)
    assert files_under("in") == before


@pytest.mark.parametrize("source", ["in", "in/*/*.txt", "in/**/*.txt", ["in/real", "in/latest", "in/latest/1.txt"]])
def test_a_file_that_two_paths_reach_is_read_once_by_the_direct_one(make, tmp_path, source):
    make("in/real/1.txt", "in/latest -> in/real", "in/other/same.txt -> in/real/1.txt")
    found = read(source)
    assert [partition.paths for partition in found.partitions] == [[f"{tmp_path}/in/real/1.txt"]]
    assert "files that are read already" in found.notes[0]


def test_two_names_for_one_blob_of_a_cache_are_both_read_with_a_warning(make):
    make("blobs/1", "snap/a.txt -> blobs/1", "snap/b.txt -> blobs/1")
    found = read("snap")
    assert found.texts == ["blobs/1", "blobs/1"]
    assert "links to the same content" in found.notes[0]


@pytest.mark.parametrize(
    ("url", "folder", "wanted"),
    [
        ("s3a://bkt/out/a", "s3://bkt/out/", True),
        ("s3://bkt//out//a", "S3://bkt/out", True),
        ("simplecache::s3://bkt/out", "s3://bkt", True),
        ("s3://bkt/out2", "s3://bkt/out", False),
        ("s3://bkt/ob1", "s3://bkt/ob[1]", False),
        ("gs://bkt/out", "s3://bkt/out", False),
        ("file:///data/a", "/data/b/../", True),
        ("file://localhost/data/a", "/", True),
    ],
)
def test_places_are_compared_however_they_are_spelt(url, folder, wanted):
    assert is_within(url, folder) == wanted


def test_a_path_keeps_its_links_unless_it_climbs_out_of_one(make, tmp_path):
    make("far/real/1.txt", "link -> far/real")
    assert absolute_url("far/../link/") == f"{tmp_path}/link"
    assert absolute_url("link/../out") == f"{tmp_path}/far/out"
