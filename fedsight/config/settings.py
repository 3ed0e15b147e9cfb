"""The groups of settings joined, read from flags or a run config, and written back."""

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator

from fedsight.algorithms.fedq.options import DEFAULT_MIN_CLASS_IMAGES, Disclosure
from fedsight.config.common import READING_SETTINGS, CommonSettings, SiteSettings
from fedsight.config.fields import key_of
from fedsight.config.quotient import QuotientSettings
from fedsight.config.registry import BASES
from fedsight.config.training import DEFAULT_MODELS, FINE_TUNING, SGD, TrainingSettings
from fedsight.core.errors import InputError, did_you_mean

RunConfig = dict[str, bool | float | int | str]

GROUPS = (CommonSettings, TrainingSettings, QuotientSettings, SiteSettings)

# The sums travel in the first round. The others only let GA weigh the sites, by two losses each.
_CLOSED_FORM_ROUNDS_WITH_GA = 5

SIMULATION_ONLY = ("data", *READING_SETTINGS, "sites", "alpha", "device")


class Settings(SiteSettings, QuotientSettings, TrainingSettings, CommonSettings):
    """Everything that decides a run."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate flags or a run config, in which "" and None stand for the default."""
        given = {key: value for key, value in values.items() if value not in ("", None)}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(_explain(error.errors()[0])) from None

    @model_validator(mode="after")
    def _refuse_settings_of_other_methods(self) -> Self:
        for name in sorted(self.model_fields_set & self._unused_fields):
            fix = {"model": "Use --encoders", "encoders": "Use --model"}.get(name, "Leave it out")
            raise ValueError(
                f"--{key_of(name)} does not apply to --method {self.method}. "
                f"{fix}, or change the method."
            )
        return self

    @model_validator(mode="after")
    def _complete_the_recipe(self) -> Self:
        """Fill in the defaults that follow from --tune and from --base."""
        if self.one_shot:
            return self
        given = self.model_fields_set

        def default(name: str, value: object) -> None:
            if name not in given:
                self.__dict__[name] = value  # It stays unset, as `to_run_config` needs.

        default("model", DEFAULT_MODELS[self.tune])
        if self.frozen:
            default("base", "discriminant")
        if self.closed_form:
            reweights = self.uses_ga and not self.secure_aggregation
            default("rounds", _CLOSED_FORM_ROUNDS_WITH_GA if reweights else 1)

        if self.average_rounds > self.rounds:
            raise ValueError(
                f"--average-rounds cannot be {self.average_rounds} in a run of {self.rounds} "
                "rounds. Lower it, or raise --rounds."
            )
        return self

    def _asks_for(self, name: str) -> bool:
        """Tell whether a setting was given, other than as no augmentation or no head rounds."""
        asks_for_none = name in ("augment", "head_rounds") and not getattr(self, name)
        return name in self.model_fields_set and not asks_for_none

    def changed(self, **changes: Any) -> Self:
        """Return these settings with other values, and with the defaults that follow from those."""
        return self.parse(self.model_dump(exclude_unset=True) | changes)

    def at_sites(self, real: bool) -> Self:
        """Fill in the defaults that protect real sites. Artificial ones are an experiment."""
        withholds = real and self.epsilon is None  # Noise hides a small class as it does any other.
        defaults = {
            "secure_aggregation": real and not self.obstacle_to_masks,
            "min_class_images": DEFAULT_MIN_CLASS_IMAGES if withholds else 1,
        }
        return self.changed(**{n: v for n, v in defaults.items() if n not in self.model_fields_set})

    @property
    def obstacle_to_masks(self) -> str | None:
        """The flag under which the server needs what a single site sends, if there is one."""
        if self.one_shot:
            return f"--method {self.method}"
        if BASES[self.base].needs_single_updates:
            return f"--base {self.base}"
        return "--quorum 1" if self.quorum == 1 else None

    @property
    def keeps_equal_weights(self) -> bool:
        """Whether masks leave GA no second round, in which it could move the weights."""
        return self.uses_ga and self.closed_form and self.secure_aggregation

    @property
    def disclosure(self) -> Disclosure:
        """The limits on what a site sends under FedQ."""
        return Disclosure(self.epsilon, self.delta, self.min_class_images)

    def check_weight_limits(self, num_sites: int) -> None:
        """Refuse a floor or a cap that would keep GA's weights from moving."""
        if self.uses_ga and not self.min_weight < 1 / num_sites < self.max_weight:
            raise InputError(
                f"With {num_sites} sites, --min-weight must be below 1/{num_sites} and "
                "--max-weight above it. Move them apart."
            )

    @model_validator(mode="after")
    def _require_scores_for_a_threshold(self) -> Self:
        for flag, withholds in (
            ("--epsilon", self.epsilon is not None),
            ("--readout none", self.readout == "none"),
        ):
            if withholds and self.positive is not None:
                raise ValueError(
                    f"--positive cannot work with {flag}, under which the sites send no scores by "
                    "class to set a threshold on. Leave one of them out."
                )
        return self

    @model_validator(mode="after")
    def _refuse_what_needs_a_single_update(self) -> Self:
        if not self.secure_aggregation:
            return self
        if flag := self.obstacle_to_masks:
            raise ValueError(
                f"{flag} works on what each single site sends, which --secure-aggregation hides. "
                "Leave one of them out."
            )
        if self.closed_form and self.rounds > 1:
            raise ValueError(
                "Under secure aggregation, --base discriminant has one round, because the same "
                "sums under several weights would give each site's away. Leave --rounds out, or "
                "train with --base fedavg, or add --no-secure-aggregation."
            )
        return self

    @model_validator(mode="after")
    def _require_a_folder_to_resume(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("--resume needs to know which run. Give its folder as --out.")
        return self

    @property
    def only_encodes(self) -> bool:
        """Whether no site trains its encoder, so that features are all that a run needs of it."""
        return self.frozen or self.one_shot

    @property
    def _unused_fields(self) -> set[str]:
        return set((TrainingSettings if self.one_shot else QuotientSettings).model_fields)

    def without_effect(self) -> Iterator[tuple[str, str]]:
        """Yield the key of each setting that was given in vain, with what would make it apply."""
        ga = ("step_size", "step_decay", "step_damping", "min_weight", "max_weight", "gap_images")
        for names, idle, remedy in (
            (ga, not self.uses_ga, "with --method ga"),
            (ga, self.keeps_equal_weights, "with --base fedavg or --no-secure-aggregation"),
            (FINE_TUNING, self.frozen, "with --tune lora or --tune full"),
            (SGD, self.closed_form, "with a base that trains by SGD, such as --base fedavg"),
            (("proximal_mu",), self.base != "fedprox", "with --base fedprox"),
            (("select_by",), self.average_rounds > 1, "without --average-rounds"),
            (("validation_fraction",), self.one_shot and not self.positive, "with --positive"),
            (("test_fraction",), self.holdout is not None, "without --holdout"),
        ):
            if idle:
                yield from ((key_of(name), remedy) for name in names if self._asks_for(name))

    def refuse_those_without_effect(self, but: Container[str] = ()) -> None:
        """Refuse a setting that does not apply, unless its key is in `but`.

        Parsing cannot do this, since a stored run has a value for every setting.
        """
        for key, remedy in self.without_effect():
            if key not in but:
                raise InputError(
                    f"--{key} has no effect here. It applies only {remedy}. "
                    f"Run it that way, or leave --{key} out."
                )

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


def parse_submitted(values: Mapping[str, Any], server_kit: Path) -> Settings:
    """Validate flags or a run config. The kit, which lists the sites, stands in for the data."""
    for key in map(key_of, SIMULATION_ONLY):
        if values.get(key, "") != "":
            raise InputError(
                f"--{key} is for simulations: a partner site's own file names its images, how "
                "they are read, and its device. Leave it out."
            )
    settings = Settings.parse({**values, "data": server_kit}).at_sites(real=True)
    if settings.one_shot and settings.readout != "none" and settings.anchors is None:
        raise InputError(
            "The server has no images to take anchors from. Give --anchors a folder of public, "
            "unlabelled images like the sites' own."
        )
    return settings
