"""Build real-text benchmark corpora from Debian packages (needs apt-get and dpkg-deb).

    corpus.py OUT_DIR [prose] [multilingual] [code] [pages]      default: prose multilingual

Each corpus is OUT_DIR/NAME.jsonl with one {"id", "text"} object a line. No document
repeats, so a cache or a word counter sees the vocabulary grow as it does on real data.
The text keeps its packages' licences: measure with it, never commit it.
"""

import gzip
import hashlib
import html
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

HELP_LANGUAGES = "ca cs da de dz el es et eu fi fr gl hi hu id it ja km ko nl om pl pt ru sl sv tr vi zh-cn zh-tw"
PARAGRAPH = re.compile(r"<(p|div) [^>]*?(?:class=\"para\"|id=\"par_)[^>]*>(.*?)</\1>", re.S)


def unpack(work: Path, *packages: str) -> Path:
    subprocess.run(["apt-get", "download", "-qq", *packages], cwd=work, check=True, stderr=subprocess.DEVNULL)
    for deb in work.glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", deb, work], check=True)
    return work / "usr"


def read(path: Path) -> str:
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix in (".gz", ".dz") else data).decode("utf-8", "ignore")


def files(root: Path, pattern: str) -> list[Path]:
    return [p for p in sorted(root.glob(pattern)) if p.is_file() and not p.is_symlink()]


def prose(work: Path) -> Iterator[str]:
    """English: kernel and Python manuals, and the GCIDE dictionary."""
    usr = unpack(work, "linux-doc-6.1", "python3.11-doc", "dict-gcide")
    for path in files(usr, "share/doc/*/html/_sources/**/*.txt"):
        if "translations" not in path.parts:
            yield read(path)
    entries = [" ".join(e.split()) for e in read(usr / "share/dictd/gcide.dict.dz").split("\n\n")]
    for start in range(0, len(entries), 20):
        yield "\n".join(entries[start : start + 20])


def multilingual(work: Path) -> Iterator[str]:
    """About 40 languages: the Debian handbook, LibreOffice help, man pages, fortunes."""
    usr = unpack(
        work, "debian-handbook", "fortunes-ru", "fortunes-zh", "manpages-ja", "manpages-zh", "manpages-ru",
        *(f"libreoffice-help-{language}" for language in HELP_LANGUAGES.split()),
    )  # fmt: skip
    seen: set[str] = set()
    for path in files(usr, "share/**/*.html"):
        found = (" ".join(html.unescape(re.sub(r"<[^>]+>", "", m[2])).split()) for m in PARAGRAPH.finditer(read(path)))
        fresh = [p for p in dict.fromkeys(found) if p and p not in seen]
        seen.update(fresh)
        yield "\n".join(fresh)
    for path in files(usr, "share/man/*/*/*.gz"):
        yield "\n".join(line for line in read(path).splitlines() if not line.startswith("."))
    for path in files(usr, "share/games/fortunes/**/*"):
        if path.suffix != ".dat":
            yield from read(path).split("\n%\n")


def code(work: Path) -> Iterator[str]:
    """The Linux kernel's sources: over 1 GB, with single documents above 20 MB."""
    with tarfile.open(unpack(work, "linux-source-6.1") / "src/linux-source-6.1.tar.xz", "r|xz") as archive:
        for member in archive:
            if member.isfile() and (handle := archive.extractfile(member)):
                yield handle.read().decode("utf-8", "ignore")


def pages(work: Path) -> Iterator[str]:
    """English HTML as it is: the manuals of Python, PostgreSQL, Git, Apache and Debian."""
    usr = unpack(work, "python3.11-doc", "postgresql-doc-15", "git-doc", "apache2-doc", "debian-handbook")
    for folder in ("python3.11", "postgresql-doc-15", "git-doc", "apache2-doc/manual/en", "debian-handbook/html/en-US"):
        yield from map(read, files(usr, f"share/doc/{folder}/**/*.html"))


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    for name in sys.argv[2:] or ["prose", "multilingual"]:
        target, seen, size = out / f"{name}.jsonl", set(), 0
        partial = target.with_suffix(".partial")
        with tempfile.TemporaryDirectory() as work, partial.open("w", encoding="utf-8") as sink:
            for text in {"prose": prose, "multilingual": multilingual, "code": code, "pages": pages}[name](Path(work)):
                data = text.encode()
                digest = hashlib.blake2b(data, digest_size=12).digest()
                if text.strip() and digest not in seen:
                    sink.write(json.dumps({"id": len(seen), "text": text}, ensure_ascii=False) + "\n")
                    seen.add(digest)
                    size += len(data)
        partial.rename(target)
        print(f"{target}: {len(seen):,} documents, {size / 1e6:,.0f} MB of text")


if __name__ == "__main__":
    main()
