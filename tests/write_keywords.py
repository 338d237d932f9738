"""Write `keywords.py` from the settings, so that editors and mypy know each keyword. Run it with `make keywords`."""

from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import tokenmill
from tokenmill.flows.commands import COMMANDS, load_command
from tokenmill.tasks.config.settings import COMPARE, READ, RUN, STREAM, CommandSchema, dataset_schema
from tokenmill.tasks.config.values import AcceptedType

PATH = Path(__file__).parents[1] / "tokenmill/keywords.py"
HEADER = '''"""The keywords of each function, for editors and type checkers. None stands for the default.

`make keywords` writes this file from `tasks/config/settings.py`. Do not edit it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date
from os import PathLike
from typing import Any, Literal, Required, TypedDict
'''


def keywords_source() -> str:
    """The text of `keywords.py`."""
    commands = [load_command(name).schema for name in COMMANDS if name in tokenmill.__all__]
    declared: dict[str, list[str]] = {}
    classes = []
    for schema in sorted([*commands, RUN, COMPARE, STREAM, READ, dataset_schema("dataset")], key=_count_keywords):
        name, fields = f"{schema.command.capitalize()}Keywords", list(_field_lines(schema))
        classes.append(_class_source(name, schema.command, fields, declared))
        declared[name] = fields
    return HEADER + "".join(classes)


def _count_keywords(schema: CommandSchema) -> int:
    return len(schema.keywords)


def _class_source(name: str, command: str, fields: list[str], declared: dict[str, list[str]]) -> str:
    """Write a class that inherits from the largest earlier one whose keywords are all its own too."""
    base = next((other for other in reversed(declared) if set(declared[other]) <= set(fields)), "TypedDict")
    subject = "every function that reads a dataset" if command == "dataset" else f"`tokenmill.{command}`"
    own = "".join(line for line in fields if line not in declared.get(base, ()))
    return f'\n\nclass {name}({base}, total=False):\n    """The settings of {subject}."""\n\n{own}'


def _field_lines(schema: CommandSchema) -> Iterator[str]:
    for name, field in schema.keywords.items():
        if name in ("dry_run", "splits"):  # they decide what a function returns, so they are parameters of their own
            continue
        kind = _type_source(Annotated[field.annotation, None, *field.metadata])
        yield f"    {name}: Required[{kind}]\n" if field.is_required() else f"    {name}: {kind} | None\n"


def _type_source(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = [mark.source for mark in arguments if isinstance(mark, AcceptedType)]
        return marks[-1] if marks else _type_source(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(_type_source(choice) for choice in arguments if choice is not NoneType)
    if origin is Literal:
        return f"Literal{list(arguments)}".replace("'", '"')
    return str(annotation.__name__)


if __name__ == "__main__":
    PATH.write_text(keywords_source())
