"""Compare and describe settings in the form in which an output has recorded them."""

from collections.abc import Mapping
from typing import Any

from tokenmill.tasks.config import groups
from tokenmill.tasks.config.values import SettingsGroup, format_setting, keyword_to_flag

GROUPS = [kind for kind in vars(groups).values() if isinstance(kind, type) and issubclass(kind, SettingsGroup)]


def non_default_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded settings less the defaults, so that a setting which a later release adds changes nothing."""
    return {name: value for name, value in recorded.items() if setting_default(name) != value}


def comparable_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What two runs must have in common to give the same rows."""
    return {name: comparable_value(value) for name, value in non_default_settings(recorded).items()}


def comparable_value(value: Any) -> Any:
    """A recorded value, less the name of a tokenizer or a function, which is the same whatever it is called."""
    if isinstance(value, list):
        return [comparable_value(item) for item in value]
    return value["sha256"] if isinstance(value, dict) and value.keys() == {"name", "sha256"} else value


def describe_settings(recorded: Mapping[str, Any]) -> str:
    """The recorded settings that are not defaults, as flags."""
    return ", ".join(
        f"{keyword_to_flag(name)} {format_setting(value)}" for name, value in non_default_settings(recorded).items()
    )


def setting_default(name: str) -> Any:
    """A setting's default, in the form in which it is recorded. Commands that share a name share its default."""
    fields = (group.model_fields.get(name) for group in GROUPS)
    default = next((field.default for field in fields if field and not field.is_required()), None)
    return list(default) if isinstance(default, tuple) else default
