"""Tar and zip, written by Python's own modules and by GNU tar. The oracle is the folder that they were made from."""

import gzip
import io
import random
import subprocess
import tarfile
import zipfile

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support import read, read_rows, write_jsonl

from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.io import members

TARS = {"pax.tar": tarfile.PAX_FORMAT, "gnu.tar": tarfile.GNU_FORMAT, "ustar.tar": tarfile.USTAR_FORMAT}
ZIPS = {"stored.zip": zipfile.ZIP_STORED, "deflated.zip": zipfile.ZIP_DEFLATED}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "corpus"
    (deep := folder / ("é" * 30) / ("long" * 20)).mkdir(parents=True)
    (folder / "__MACOSX").mkdir()
    for number in range(30):
        (deep / f"{number}.txt").write_text(f"one {number}\ntwo {number}\n")
    write_jsonl(folder / "big.jsonl", [{"text": f"record {number}"} for number in range(3000)])
    pq.write_table(pa.table({"text": ["parquet"]}), folder / "a.parquet")
    pyarrow.feather.write_feather(pa.table({"text": ["arrow"]}), folder / "a.arrow")
    contents = {"a.csv": b"id;Text\n1;csv\n", "b.txt.gz": gzip.compress(b"gzip"), "empty.txt": b"", "a.jpg": b"?"}
    for name, content in (contents | {"README.md": b"paper", "__MACOSX/._a.txt": b"junk"}).items():
        (folder / name).write_bytes(content)
    return folder


def pack(folder, name, seed=0):
    paths, archive = sorted(path for path in folder.rglob("*")), folder.parent / name
    random.Random(seed).shuffle(paths)
    if name.endswith(".zip"):
        with zipfile.ZipFile(archive, "w", ZIPS.get(name, zipfile.ZIP_DEFLATED)) as file:
            for path in paths:
                file.write(path, path.relative_to(folder))
        return archive
    with tarfile.open(archive, f"w:{name.partition('.tar.')[2]}", format=TARS.get(name, tarfile.PAX_FORMAT)) as file:
        for path in filter(lambda path: path.is_file(), paths):
            file.add(path, f"./{path.relative_to(folder)}")
    return archive


def tar_of(path, contents):
    with tarfile.open(path, "w") as file:
        for name, content in contents:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            file.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", [*TARS, *ZIPS])
def test_an_archive_gives_its_folders_rows_in_their_order(folder, name):
    found = read(pack(folder, name), partition_size="20KB")
    assert found.texts == read(folder).texts
    assert "Left out 3 files" in found.notes[0]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar.bz2", "a.tar.xz"])
def test_a_compressed_tar_gives_them_in_its_own_order_and_goes_back_only_once(folder, name, monkeypatch):
    archive, rewind, rewinds = pack(folder, name), members.ArchiveReader._rewind, []
    monkeypatch.setattr(members, "KEPT_BYTES", (folder / "big.jsonl").stat().st_size)
    monkeypatch.setattr(members, "RECENT_BYTES", 2**10)
    monkeypatch.setattr(members.ArchiveReader, "_rewind", lambda reader: rewinds.append(rewind(reader)))
    assert sorted(read(archive).texts) == sorted(read(folder).texts)
    assert len(rewinds) == 3  # to list, to check the columns and to read


def test_a_bad_record_in_a_small_member_is_located_without_going_back(tmp_path, monkeypatch):
    (folder := tmp_path / "corpus").mkdir()
    for number in range(300):
        (folder / f"{number}.txt").write_bytes(b"good\n\xff\n")
    archive, rewinds, rewind = pack(folder, "a.tar.gz"), [], members.ArchiveReader._rewind
    monkeypatch.setattr(members.ArchiveReader, "_rewind", lambda reader: rewinds.append(rewind(reader)))
    assert [bad["position"] for bad in read(archive, on_bad_record="skip").bad] == ["line 2 (byte 5)"] * 300
    assert len(rewinds) <= 3


def test_a_member_longer_than_what_is_kept_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "KEPT_BYTES", 1000)
    lines = [f"line {number}" for number in range(5000)]
    plain = tar_of(tmp_path / "a.tar", [(name, "\n".join(lines).encode()) for name in ("a.txt", "b.txt")])
    (tmp_path / "a.tgz").write_bytes(gzip.compress(plain.read_bytes()))
    assert read(tmp_path / "a.tgz").texts == read(plain, partition_size="9KB").texts == 2 * lines


def test_gnu_tar_with_links_and_joined_archives(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.txt").write_text("a")
    (folder / "b.txt").hardlink_to(folder / "a.txt")
    (folder / "c.txt").symlink_to("/etc/hostname")
    first = subprocess.check_output(["tar", "-c", "-C", folder, "."])
    (tmp_path / "both.tar").write_bytes(first + tar_of(tmp_path / "d.tar", [("d.txt", b"d")]).read_bytes())
    found = read(tmp_path / "both.tar")
    assert (found.texts, "c.txt" in found.notes[0]) == (["a", "a", "d"], True)
    assert "1 link with no content" in found.notes[0]


def test_an_incremental_gnu_tar_keeps_its_names_and_links(tmp_path):
    (folder := tmp_path / "d").mkdir()
    (folder / "a.txt").write_text("one\n")
    (folder / "b.txt").write_text("two\n")
    (folder / "c.txt").hardlink_to(folder / "a.txt")
    subprocess.run(["tar", "--incremental", "-cf", "in.tar", "d"], cwd=tmp_path, check=True)
    result = read(tmp_path / "in.tar")
    assert [one.paths for one in result.partitions] == [[f"{tmp_path}/in.tar/d/{name}.txt"] for name in "abc"]
    assert result.records == 3


@pytest.mark.parametrize("damage", [b"x", b"\0"])
def test_a_damaged_long_name_does_not_hide_its_member(tmp_path, damage):
    path = tar_of(tmp_path / "in.tar", [("n" * 120 + ".txt", b"one\n"), ("b.txt", b"two\n")])
    data = path.read_bytes()
    path.write_bytes(data[:512] + damage + data[513:])
    with pytest.raises(InputError, match="cut off or damaged"):
        read(path)


def test_a_member_of_a_negative_size_and_a_wrong_checksum_are_named(tmp_path):
    info = tarfile.TarInfo("a.txt")
    info.size = -1
    (path := tmp_path / "in.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(InputError, match="no tar header at byte 0"):
        read(path)
    packed = gzip.compress(tar_of(path, [("a.txt", b"one\n")]).read_bytes())
    (path := tmp_path / "in.tar.gz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    with pytest.raises(InputError, match="CRC check failed"):
        read(path)


def test_a_name_is_only_a_label_and_the_last_of_two_stands(tmp_path, run):
    contents = [("../../up.txt", b"w1"), ("/abs.txt", b"w2"), ("twice.txt", b"w3"), ("./twice.txt", b"w4 w4")]
    with pytest.warns(UserWarning, match="Left out 1 member with the name of a later one"):
        rows = read_rows(run(archive := tar_of(tmp_path / "a.tar", contents), keep="_source", label="text"))
    assert [row["_source"] for row in rows] == [f"{archive}/{name}.txt:byte 0" for name in ("abs", "twice", "up")]
    assert [len(row["input_ids"]) for row in rows] == [1, 2, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "out"]


def test_a_saved_dataset_gives_its_rows_once(tmp_path):
    datasets.Dataset.from_dict({"text": ["old"] * 2}).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.Dataset.from_dict({"text": ["new"]}).save_to_disk(tmp_path / "saved")
    assert read(pack(tmp_path / "saved", "saved.zip")).texts == ["new"]


def test_in_a_folder_an_archive_is_read_only_on_request(tmp_path):
    (tmp_path / "a.txt").write_text("unpacked")
    for number in range(2):
        tar_of(tmp_path / f"{number}.tar", [("en/a.txt", b"en"), ("de/a.txt", b"de"), ("en/a.json", b'{"label": 1}')])
    assert (read(tmp_path).texts, "--format tar" in read(tmp_path).notes[0]) == (["unpacked"], True)
    assert read(f"{tmp_path}/*.tar/**/*.txt").texts == ["de", "en"] * 2
    assert read([f"{tmp_path}/0.tar/de", f"{tmp_path}/0.tar/de/a.txt"]).texts == ["de"]
    for number in range(2):
        tar_of(tmp_path / f"{number}.tar", [("a.txt", b"packed")])
    assert read(f"{tmp_path}/*.tar").texts == read(tmp_path, format="tar").texts == ["packed"] * 2


def test_a_member_that_expands_past_the_limit_is_bad_and_is_never_loaded(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("a.txt", "fine")
        with file.open("b.txt", "w") as member:
            member.writelines([b"a" * 2**20] * 257)
    sizes, inflate = [], zipfile.ZipExtFile.read
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda file, size: sizes.append(size) or inflate(file, size))
    found = read(path, split_by="file", on_bad_record="skip")
    assert (found.texts, found.bad[0]["file"]) == (["fine"], f"{path}/b.txt")
    assert 0 < sum(sizes) < 2**22


@pytest.mark.parametrize("name", ["pax.tar", "a.tar.gz", "deflated.zip", "stored.zip"])
def test_a_cut_archive_stops_the_run_and_a_damaged_one_never_gives_a_traceback(folder, name):
    whole, rng = pack(folder, name).read_bytes(), random.Random(0)
    for number, size in enumerate([0, 100, 512, 5120, len(whole) // 2, len(whole.rstrip(b"\0")) - 9]):
        (path := folder.parent / f"{number}{name}").write_bytes(whole[: min(size, len(whole) - 9)])
        with pytest.raises(InputError, match="cut off or damaged"):
            read(path)
    expected, refused = read(folder.parent / name).texts, 0
    for number in range(40):
        at = rng.randrange(len(whole))
        (path := folder.parent / f"d{number}{name}").write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            found = read(path)
        except TokenmillError:
            refused += 1
        else:  # a plain tar has no checksum of its contents
            assert name == "pax.tar" or found.texts == expected or "Left out 4 files" in found.notes[0]
    assert refused


def test_a_zip_that_cannot_be_read_in_place_says_why(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_LZMA) as file:
        file.writestr("a.txt", "text")
    with pytest.raises(InputError, match=r"a.zip/a.txt is compressed with LZMA.*Unpack"):
        read(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("a.txt", "text")
        file.infolist()[0].flag_bits |= 1
    with pytest.raises(InputError, match=r"a.zip/a.txt is encrypted. Unpack the zip with its password"):
        read(path)


@pytest.mark.filterwarnings("ignore:Left out")
def test_the_workers_read_one_large_member_and_a_rerun_reuses_it(folder, run, tmp_path):
    archive = pack(folder, "deflated.zip")
    data = run(archive, partition_size="20KB")
    assert read_rows(data) == read_rows(run(folder, output=tmp_path / "unpacked"))
    again = run(archive, partition_size="20KB").summary
    assert again["partitions_reused"] == again["partitions"] > len(read(archive, partition_size="20KB").partitions)
