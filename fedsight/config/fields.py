"""What the groups of settings are made of."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from fedsight.core.locations import absolute

MODEL_FILE_SUFFIX = ".toml"


def key_of(field_name: str) -> str:
    """Return a setting's run-config key, which is also its flag without the dashes."""
    return field_name.replace("_", "-")


def _split_commas(value: Any) -> Any:
    """Read "a, b" or "none" as a list, since Flower's run config cannot hold one."""
    if not isinstance(value, str):
        return value
    return () if value == "none" else tuple(filter(None, map(str.strip, value.split(","))))


def absolute_if_folder(model_name: str) -> str:
    """Pin a model that is given as a path, which Flower would look for in another folder."""
    is_path = model_name.startswith((".", "~")) or model_name.endswith(MODEL_FILE_SUFFIX)
    return str(absolute(Path(model_name)).resolve()) if is_path else model_name


AbsolutePath = Annotated[Path, AfterValidator(absolute)]
ModelName = Annotated[str, AfterValidator(absolute_if_folder)]
CommaSeparated = BeforeValidator(_split_commas)


class Group(BaseModel):
    """Settings that belong together. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=key_of,
        populate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
