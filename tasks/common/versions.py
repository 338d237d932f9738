"""The versions of the libraries that decide the output's bytes."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version

from tokenmill.tasks.common.errors import InputError

LIBRARIES = ("tokenmill", "tokenizers", "pyarrow")


@cache
def installed_versions() -> dict[str, str]:
    """The version of each of LIBRARIES that this process has."""
    return {name: version(name) for name in LIBRARIES}


def check_versions(place: str, found: Mapping[str, object], wanted: Mapping[str, str]) -> None:
    """Refuse a scheduler or a worker whose versions are not the driver's."""
    for name, wanted_version in wanted.items():
        if found.get(name) != wanted_version:
            has = f"{name} {found[name]}" if isinstance(found.get(name), str) else f"no {name}"
            raise InputError(
                f"{place} has {has}, and the driver has {wanted_version}.", "Install the same one everywhere."
            )
