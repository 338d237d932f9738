"""From paths, folders, globs and URLs to a list of files in a stable order."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.formats import (
    ARCHIVES,
    FORMAT_CHOICES,
    FORMATS,
    archive_by_name,
    describe_unsupported_file,
    format_by_content,
    format_by_name,
)
from tokenmill.tasks.io.files import (
    HUB,
    HUB_REMEDY,
    File,
    absolute_url,
    filesystem,
    is_local,
    redact_credentials,
    storage_errors,
)
from tokenmill.tasks.io.folder import HIDDEN
from tokenmill.tasks.sources.any_format import refuse_lfs_pointer, with_path_columns
from tokenmill.tasks.sources.archives import list_archive
from tokenmill.tasks.sources.fingerprints import CTIME, Info, file_fingerprint, stat_file
from tokenmill.tasks.sources.formats.chunks import peek
from tokenmill.tasks.sources.layouts import (
    CARD,
    CARD_BYTES,
    ORIGINALS,
    check_one_split,
    default_configuration,
    find_compressed_twins,
    find_converted_originals,
    find_metadata_files,
    find_stale_arrow_files,
    find_stray_pages,
    is_hf_metadata_file,
)
from tokenmill.tasks.sources.overlap import OutputGuard, drop_repeated_files
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.sources.walk import HubCommitResolver, list_local, list_remote, matches_glob, split_glob


@dataclass(frozen=True)
class FoundFiles:
    """The files to read, the names of those that were left out, and other warnings."""

    files: list[File]
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    inner: str = ""  # a glob for the members of those files that are archives

    @property
    def notes(self) -> list[str]:
        """All the warnings, starting with one about the files that were left out, if any were."""
        if not self.left_out:
            return self.warnings
        kinds = "hidden, starting with _, of no known format, or a README or the like"
        note = f"Left out {plural(len(self.left_out), 'file')} ({kinds}): {quote_names(self.left_out, 5)}."
        if archive := next(filter(archive_by_name, self.left_out), None):
            note += f" To read an archive such as {archive!r}, name it, or pass --format {archive_by_name(archive)}."
        if unread := next(filter(describe_unsupported_file, self.left_out), None):
            note += f" {unread!r} {describe_unsupported_file(unread)}"
        return [note, *self.warnings]


@dataclass(frozen=True)
class _InputPath:
    """One path, folder, glob or URL."""

    url: str
    request: ReadRequest
    options: Mapping[str, Any]
    guard: OutputGuard
    roots: tuple[str, str] = ("", "")  # of a repository on the Hub: as it was given, and with the commit that `url` has

    @property
    def chosen_format(self) -> str | None:
        return self.request.settings.format if self.request.settings.format in FORMATS else None

    @property
    def chosen_archive(self) -> str | None:
        return self.request.settings.format if self.request.settings.format in ARCHIVES else None

    def find(self) -> FoundFiles:
        """The input's files, of which some may be archives. It may lead into those, as `*.tar/en/*.txt` does."""
        found = self._find()
        parts = self.url.split("/")
        count = next((count for count, part in enumerate(parts[:-1], 1) if archive_by_name(part)), 0)
        if found.files or found.left_out or not count:
            return found
        outer = replace(self, url="/".join(parts[:count]))._find()
        return FoundFiles([file for file in outer.files if file.format in ARCHIVES], inner="/".join(parts[count:]))

    def find_members(self, archive: File, pattern: str) -> FoundFiles:
        """The files in an archive, chosen as those of a folder are."""
        contents = list_archive(archive)
        stale = find_stale_arrow_files(contents.read, contents.entries)
        files, left_out, outdated, links = [], [], [], []
        for path, entry in contents.entries.items():
            name = path[len(archive.path) + 1 :]
            if (pattern and not matches_glob(name, pattern)) or is_hf_metadata_file(path, contents.entries):
                continue
            if path in stale:
                outdated.append(name)
            elif entry.member and (format := self._choose_format(name, pattern)):
                files.append(contents.file(path, format))
            elif self._choose_format(name, pattern):
                links.append(name)
            else:
                left_out.append(name)
        warnings = _notes_on_stale(outdated)
        if links:
            count, names = plural(len(links), "link"), quote_names(links, 5)
            warnings.append(
                f"Left out {count} with no content in the archive: {names}. Make it with tar --dereference."
            )
        if contents.replaced:
            count, names = plural(len(contents.replaced), "member"), quote_names(contents.replaced, 5)
            warnings.append(f"Left out {count} with the name of a later one, as unpacking would: {names}.")
        return self._without_paperwork(files, left_out, warnings)

    def _find(self) -> FoundFiles:
        url = self.url
        system, path = filesystem(url, self.options)
        if is_local(url) and os.path.exists(url) and not (os.path.isfile(url) or os.path.isdir(url)):
            raise InputError(f"{url} is a pipe or a device, which workers cannot share.", "Write it to a file first.")
        if not system.isfile(path):
            return self._find_under(system, path)
        self.guard.check_input(url)
        name = redact_credentials(url).rpartition("/")[2]
        file = self._make_file(name, url, stat_file(url, self.options), "")
        self._refuse_as_text([file])
        format = archive_by_name(name) or self.chosen_archive or self.chosen_format or format_by_name(name)
        return FoundFiles([replace(file, format=format or _sniff_format(file, self.request))])

    def _find_under(self, system: Any, path: str) -> FoundFiles:
        root, pattern = split_glob(system, path)
        root_url = self.url[: len(self.url) - len(path) + len(root)]
        self.guard.check_input(root_url or "/")
        listed = list_local(root, pattern) if is_local(self.url) else list_remote(system, root, pattern)
        stale = find_stale_arrow_files(system.cat_file, listed.files)
        files, left_out, outdated = [], [], []
        for found, info in sorted(listed.files.items()):
            name = found[len(root) :].lstrip("/")
            url = f"{root_url}/{name}"
            if self.guard.is_output(url) or self.guard.is_working_file(url) or is_hf_metadata_file(found, listed.files):
                continue
            if found in stale:
                outdated.append(name)
            elif format := self._format_in_folder(name, pattern):
                self.guard.check_found(url)
                files.append(self._make_file(name, url, info, format))
            else:
                left_out.append(name)
        for folder in listed.closed:
            if os.path.basename(folder) != "lost+found" and not _is_hidden(folder[len(root) :], pattern):
                raise InputError(
                    f"{folder} may hold files of {self._display_url(self.url)}, and you may not list it.",
                    "Get that right, or name inputs that leave the folder out.",
                )
        card = b""
        if not pattern and f"{root}/{CARD}" in listed.files:
            with system.open(f"{root}/{CARD}", "rb") as handle:
                card = handle.read(CARD_BYTES)
        return self._without_paperwork(files, left_out, _notes_on_stale(outdated), card)

    def _without_paperwork(
        self, files: list[File], left_out: list[str], warnings: Sequence[str] = (), card: bytes = b""
    ) -> FoundFiles:
        """The files that are data: no README or the like, and only those of a dataset card's default configuration."""
        papers, splits = find_metadata_files(files), {}
        if configuration := default_configuration(card, self._display_url(self.url)):
            papers, splits = papers | {CARD}, configuration.splits(files)
            if others := [file.name for file in files if file.name not in splits and file.name not in papers]:
                note = f"Left out {plural(len(others), 'file')} outside the card's configuration {configuration.name!r}"
                warnings = [*warnings, f"{note}: {quote_names(others, 5)}. To read those, name them."]
                files = [file for file in files if file.name in splits]
        if twins := set() if self.chosen_format else find_compressed_twins(files):
            warnings = [*warnings, f"Left out what lies beside its unpacked copy: {quote_names(sorted(twins), 5)}."]
        if originals := find_converted_originals(files):
            note = (
                f"Left out what lies beside a file of its name in another format: {quote_names(sorted(originals), 5)}"
            )
            warnings, twins = [*warnings, f"{note}. To read those, name them."], twins | originals
        files = [file for file in files if file.name not in papers and file.name not in twins]
        if pages := find_stray_pages(files, self._display_url(self.url)):
            note = f"Left out {plural(len(pages), 'HTML file')} beside other data: {quote_names(sorted(pages), 5)}."
            warnings = [*warnings, f"{note} To read those, name them, as in '**/*.html'."]
            files = [file for file in files if file.name not in pages]
        self._refuse_as_text(files)
        on_splits = [] if self.request.has_splits else check_one_split(files, splits)
        left_out = [name for name in left_out if HIDDEN not in name.split("/")]  # a dataset's own files
        return FoundFiles(files, left_out + sorted(papers), [*on_splits, *warnings])

    def _refuse_as_text(self, files: Sequence[File]) -> None:
        """Raise InputError if the files are all of kinds that `--format text` would make garbage of."""
        is_plain_text = self.chosen_format == "text" and not self.request.reads_all  # or else a function parses them
        if is_plain_text and files and all(describe_unsupported_file(file.name) for file in files):
            raise InputError(f"{files[0].path} {describe_unsupported_file(files[0].name)}")
        if is_plain_text and files and all(format_by_name(file.name) in ORIGINALS for file in files):
            raise InputError(
                f"{files[0].path} is no plain text, but {format_by_name(files[0].name)}.", "Drop --format."
            )

    def _display_url(self, url: str) -> str:
        given, pinned = self.roots
        url = given + url.removeprefix(pinned)
        return redact_credentials(url).encode(errors="backslashreplace").decode()  # a name need not be UTF-8

    def _format_in_folder(self, name: str, pattern: str) -> str | None:
        """An archive is read only if its kind is asked for, and then nothing beside it is."""
        if not (asked := archive_by_name(pattern) or self.chosen_archive):
            return self._choose_format(name, pattern)
        return asked if archive_by_name(name) == asked and not _is_hidden(name, pattern) else None

    def _choose_format(self, name: str, pattern: str) -> str | None:
        return None if _is_hidden(name, pattern) else self.chosen_format or format_by_name(name)

    def _make_file(self, name: str, url: str, info: Info, format: str) -> File:
        if info["size"] is None:
            raise InputError("the server does not tell its size.", "Download it first.", place=self._display_url(url))
        place = url, self.options, self._display_url(self.url)
        return File(
            self._display_url(url),
            name,
            info["size"],
            file_fingerprint(url, info),
            format,
            *place,
            ctime=info.get(CTIME, 0),
        )


def find_files(
    inputs: Sequence[str],
    request: ReadRequest,
    options: Mapping[str, Any],
    guard: OutputGuard | None,
    *,
    may_be_empty: bool = False,
) -> FoundFiles:
    """Find the files of these paths, folders, globs and URLs.

    Inputs keep the order given. Within a folder or a glob, files are sorted by path. The `guard` refuses an input
    that the run could replace, and passes over the run's own folders.
    With `may_be_empty`, an input that has no file gives only a warning, as long as another has one.
    """
    guard = guard or OutputGuard({})
    commits = HubCommitResolver(options)
    files: dict[str, File] = {}
    left_out: list[str] = []
    warnings: list[str] = []
    empty: list[str] = []
    for url in map(absolute_url, inputs):
        with storage_errors(url):
            given, pinned = roots = commits.pin(url)
            found = (one := _InputPath(pinned + url.removeprefix(given), request, options, guard, roots)).find()
        found = _with_members(one, found)
        if not found.files:
            is_explained = any(archive_by_name(name) or describe_unsupported_file(name) for name in found.left_out)
            remedy = " Name the --format." if found.left_out and not is_explained else ""
            cause = (
                " ".join(found.notes) + remedy
                or f"No file is there. {HUB_REMEDY if url.startswith(HUB) else 'Check the path'}."
            )
            empty.append(f"{redact_credentials(url)}: nothing to read. {cause}")
            if not may_be_empty or len(empty) == len(inputs):
                raise InputError(empty[0])
            continue
        for file in found.files:
            if files.setdefault(file.path, file).url != file.url:
                raise InputError(
                    f"Several inputs are {file.path} but for their credentials or query.", "Download them first."
                )
        left_out += found.left_out
        warnings += found.warnings
    distinct, notes = drop_repeated_files(list(files.values()))
    return FoundFiles(with_path_columns(distinct, request), left_out, empty + warnings + notes)


def _with_members(source: _InputPath, found: FoundFiles) -> FoundFiles:
    """The same with each archive replaced by its members."""
    if not any(file.format in ARCHIVES for file in found.files):
        return found
    distinct, notes = drop_repeated_files(found.files)
    files, left_out, warnings = list[File](), [*found.left_out], [*found.warnings, *notes]
    for file in distinct:
        refuse_lfs_pointer(file)
        inside = source.find_members(file, found.inner) if file.format in ARCHIVES else FoundFiles([file])
        files += inside.files
        left_out += inside.left_out
        warnings += inside.warnings
    return FoundFiles(files, left_out, list(dict.fromkeys(warnings)))


def _notes_on_stale(names: list[str]) -> list[str]:
    return [f"Left out what the latest save_to_disk did not write: {quote_names(names, 5)}."] if names else []


def _is_hidden(name: str, pattern: str) -> bool:
    """Whoever spells a hidden name in a glob means it. Excel keeps `~$NAME` beside a workbook that is open."""
    return any(part.startswith((".", "_", "~$")) and f"/{part[0]}" not in f"/{pattern}" for part in name.split("/"))


def _sniff_format(file: File, request: ReadRequest) -> str:
    refuse_lfs_pointer(file)
    if unread := describe_unsupported_file(file.name) or describe_unsupported_file("", head := peek(file, request)):
        raise InputError(f"{file.path} {unread}")
    if format := format_by_content(head):
        return format
    raise InputError(
        "its name does not tell its format.",
        f"Pass --format with one of: {', '.join(FORMAT_CHOICES[1:])}.",
        place=file.path,
    )
