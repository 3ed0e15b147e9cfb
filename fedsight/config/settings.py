"""The groups of settings joined, read from flags or a run config, and written back."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import ValidationError, model_validator

from fedsight.config.common import CommonSettings
from fedsight.config.fields import key_of
from fedsight.config.quotient import QuotientSettings
from fedsight.config.sites import SiteSettings
from fedsight.config.training import TrainingSettings
from fedsight.errors import InputError, did_you_mean

RunConfig = dict[str, bool | float | int | str]

GROUPS = (CommonSettings, TrainingSettings, QuotientSettings, SiteSettings)


class Settings(SiteSettings, QuotientSettings, TrainingSettings, CommonSettings):
    """Everything that decides a run."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate flags or a run config, in which "" stands for the default."""
        try:
            return cls.model_validate({key: value for key, value in values.items() if value != ""})
        except ValidationError as error:
            raise InputError(_explain(error.errors()[0])) from None

    @model_validator(mode="after")
    def _refuse_settings_of_other_methods(self) -> Self:
        for name in sorted(self.model_fields_set & self._unused_fields):
            mend = {"model": "Use --encoders", "encoders": "Use --model"}.get(name, "Leave it out")
            raise ValueError(
                f"--{key_of(name)} does not apply to --method {self.method}. "
                f"{mend}, or change the method."
            )
        return self

    @model_validator(mode="after")
    def _require_a_folder_to_resume(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("--resume needs to know which run. Give its folder as --out.")
        return self

    @property
    def _unused_fields(self) -> set[str]:
        return set((TrainingSettings if self.method == "fedq" else QuotientSettings).model_fields)

    def without_effect(self) -> Iterator[str]:
        """Yield a warning for each setting that was changed in vain."""
        is_plain, frozen = self.method == "plain", self.freeze_encoder
        ga = ("step_size", "step_decay", "min_weight", "max_weight", "gap_images")
        fine_tuning = ("augment", "head_rounds", "freeze_batchnorm")
        for names, idle, reason in (
            (ga, is_plain, "with --method plain"),
            (fine_tuning, frozen, "with --freeze-encoder"),
            (("proximal_mu",), self.base != "fedprox", "unless the base is fedprox"),
            (("select_by",), self.average_rounds > 1, "with --average-rounds"),
            (("test_fraction",), self.holdout is not None, "when a site is held out"),
        ):
            for name in names if idle else ():
                # Asking for no augmentation or no head rounds is granted.
                if (value := getattr(self, name)) != Settings.model_fields[name].default and (
                    value or name not in ("augment", "head_rounds")
                ):
                    yield f"--{key_of(name)} has no effect {reason}."

    def to_run_config(self) -> RunConfig:
        """Return what the user set, in the form that Flower carries and `parse` reads."""
        values = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude_none=True)
        return {
            key: (",".join(value) or "none") if isinstance(value, list) else value
            for key, value in values.items()
        }

    def resolved(self) -> dict[str, Any]:
        """Return every setting that this method uses, with its default filled in."""
        return self.model_dump(mode="json", by_alias=True, exclude=self._unused_fields)


def _explain(problem: Mapping[str, Any]) -> str:
    """Turn one of pydantic's complaints into a sentence about a flag."""
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    key = key_of(problem["loc"][0])
    if problem["type"] == "missing":
        return f"--{key} is required. {Settings.model_fields[key].description}"
    if problem["type"] == "extra_forbidden":
        return (
            f'There is no setting "{key}".{did_you_mean(key, map(key_of, Settings.model_fields))}'
        )
    if problem["type"] == "too_short":
        return f"--{key} needs at least one name."
    reason = problem["msg"].replace("Input should", "it must").removeprefix("Value error, ")
    return f"--{key} cannot be {problem['input']}: {reason}{'' if reason.endswith('?') else '.'}"
