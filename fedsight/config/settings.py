"""The settings of a run as a whole: read from flags or a run config, checked, and written back."""

from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError, model_validator

from fedsight.algorithms.fedq.options import DEFAULT_DELTA, Disclosure
from fedsight.config import defaults, groups
from fedsight.config.groups import key_of
from fedsight.config.registry import BASES, METHODS
from fedsight.core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from fedsight.evaluation.task import Task

RunConfig = dict[str, bool | float | int | str]

SIMULATION_ONLY = ("data", *groups.READING_SETTINGS, "sites", "alpha", "device")
_LEARNING_RATE_DROP = 0.1


class Settings(
    groups.SiteSettings,
    groups.QuotientSettings,
    groups.TrainingSettings,
    groups.MachineSettings,
    groups.ImageSettings,
    groups.SubgroupSettings,
    groups.ThresholdSettings,
    groups.SplitSettings,
    groups.RunSettings,
    groups.ManifestSettings,
    groups.DataSettings,
):
    """Everything that decides a run. Only the top of a run or of a command sees all of it."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate flags or a run config, in which "" and None stand for the default."""
        given = {key: value for key, value in values.items() if value not in ("", None)}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(_explain(error.errors()[0])) from None

    @model_validator(mode="after")
    def _complete_and_check(self) -> Self:
        given = self.model_fields_set
        if not self.one_shot:
            values = {name: getattr(self, name) for name in given}
            usual = defaults.for_training(values, self.uses_ga, self.secure_aggregation)
            # They stay unset, so that they follow any change to what they depend on.
            vars(self).update({name: usual[name] for name in usual.keys() - given})
        if contradiction := next(_contradictions(self), None):
            raise ValueError(contradiction)
        return self

    def at_sites(self, real: bool) -> Self:
        """Return these settings with the defaults of real sites, or of artificial ones."""
        usual = defaults.for_sites(real, not self.obstacle_to_masks, self.epsilon is not None)
        return self.changed(**{name: usual[name] for name in usual.keys() - self.model_fields_set})

    def changed(self, **changes: Any) -> Self:
        """Return these settings with other values, and with the defaults that follow from those."""
        return self.parse(self.model_dump(exclude_unset=True) | changes)

    def as_candidate(self, candidate: defaults.Candidate, is_trial: bool = False) -> Self:
        """Return the settings of one of the recipes that --tune auto chooses among."""
        if self.tune != "auto":
            raise InputError("the run does not choose its recipe, so none but its own can be used.")
        return self.changed(**defaults.for_candidate(candidate, self.model, is_trial))

    def to_run_config(self) -> RunConfig:
        """Return what the user set, in the form that Flower carries and `parse` reads."""
        values = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude_none=True)
        return {
            key: (",".join(value) or "none") if isinstance(value, list) else value
            for key, value in values.items()
        }

    def resolved(self) -> dict[str, Any]:
        """Return every setting that this method uses, with its default filled in."""
        return self.model_dump(mode="json", by_alias=True, exclude=self.of_other_methods)

    def task_for(self, classes: Sequence[str], has_findings: bool = False) -> "Task":
        """Return what the model is to tell about images of these classes, or of these findings."""
        # These load SciPy, which --help does not need.
        from fedsight.evaluation.findings import FindingsTask
        from fedsight.evaluation.task import Task

        if not has_findings:
            return Task.of(classes, self.positive, self.specificity, self.sensitivity)
        for obstacle in _obstacles_to_findings(self):
            raise InputError(f"The images have several findings, and {obstacle}")
        return FindingsTask(tuple(classes), None, self.specificity, self.sensitivity)

    @property
    def one_shot(self) -> bool:
        """Whether each site keeps its own frozen encoder and sends one summary, as under FedQ."""
        return METHODS[self.method].one_shot

    @property
    def uses_ga(self) -> bool:
        """Whether GA weights the sites."""
        return METHODS[self.method].uses_ga

    @property
    def frozen(self) -> bool:
        """Whether the sites train the head alone."""
        return self.tune in defaults.FROZEN

    @property
    def closed_form(self) -> bool:
        """Whether the head follows from the sites' sums, without SGD."""
        return BASES[self.base].closed_form

    @property
    def refits_head(self) -> bool:
        """Whether the sites take a fixed number of steps, and the head is then fitted again."""
        return BASES[self.base].refits_head

    @property
    def uses_adam(self) -> bool:
        """Whether the steps are AdamW's, with which adapters learn faster than with SGD."""
        return defaults.uses_adam(self.tune, self.base)

    def learning_rate_in(self, server_round: int) -> float:
        """Return the learning rate of a round, counted from 1."""
        rate = self.learning_rate or defaults.learning_rate(self.tune, self.base)
        if self.refits_head:  # Its rate changes with each step.
            return rate
        has_dropped = (server_round - 1) / self.rounds >= self.learning_rate_drop
        return rate * (_LEARNING_RATE_DROP if has_dropped else 1)

    @property
    def fits_the_head_first(self) -> bool:
        """Whether rounds of the head alone come before round 1."""
        return self.head_rounds != 0 and not self.frozen

    def for_fitting_the_head(self, from_sums: bool) -> Self:
        """Return the settings of the rounds that come before fine-tuning."""
        own = defaults.for_head_first(from_sums, self.head_rounds)
        # Equal weights under GA, as in its first round, keep a large site from standing alone.
        method = self.method if from_sums and self.uses_ga else "plain"
        return self.model_copy(update=own | {"method": method})

    @property
    def only_encodes(self) -> bool:
        """Whether no site trains its encoder, so that features are all that a run needs of it."""
        return self.frozen or self.one_shot

    @property
    def of_other_methods(self) -> set[str]:
        """The names of the settings that this method does not have."""
        group = groups.TrainingSettings if self.one_shot else groups.QuotientSettings
        return set(group.model_fields)

    @property
    def expects_faults(self) -> bool:
        """Whether the run must outlive a site that crashes, or give up on one that hangs."""
        return self.quorum is not None or self.round_timeout < groups.TWELVE_HOURS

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

    def what_the_server_sees(self, training_sites: int | None = None) -> str:
        """Say so in words. A site that is asked for its approval does not know the others."""
        if not self.secure_aggregation:
            flag = self.obstacle_to_masks
            cause = f"Masks cannot serve under {flag}" if flag else "Masks are off"
            sent = "summary" if self.one_shot else "sums and updates"
            return f"{cause}, so the server sees each site's own {sent}."
        sentences = ["The sites mask their sums and updates, so the server sees only the totals."]
        if training_sites in (2, None):
            start = "As" if training_sites else "If"
            sentences.append(f"{start} only two sites train, each can work out the other's part.")
        if self.tune == "auto" and training_sites in (3, None):
            sentences.append(
                "A trial of tuning leaves one site out, so if three sites train, the two in the "
                "trial can work out each other's updates in it."
            )
        if self.keeps_equal_weights:
            start = "On a frozen encoder the" if self.tune == "auto" else "The"
            sentences += [
                f"{start} sites keep equal weights, since changing them would give sums away."
            ]
        return " ".join(sentences)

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

    def without_effect(self) -> Iterator[tuple[str, str]]:
        """Yield the key of each setting that was given in vain, with what would make it apply."""
        # To ask for no augmentation or no head rounds is never in vain.
        turned_off = {name for name in ("augment", "head_rounds") if not getattr(self, name)}
        given = self.model_fields_set - turned_off
        ga, sgd = groups.GaSettings.model_fields, groups.SgdSettings.model_fields
        fine_tuning = groups.FineTuningSettings.model_fields
        for names, idle, remedy in (
            (ga, not self.uses_ga, "with --method ga"),
            (ga, self.keeps_equal_weights, "with --tune full or --no-secure-aggregation"),
            (fine_tuning, self.frozen, "with --tune lora or --tune full"),
            (
                ("local_steps",),
                not self.refits_head,
                "with --tune full or lora, under --base refit",
            ),
            (sgd, self.closed_form, "with a base that trains by SGD, such as --base fedavg"),
            (
                defaults.BY_EPOCHS + defaults.SELECTION,
                self.refits_head,
                "with another base, such as --base fedavg",
            ),
            (
                ("rounds", *defaults.SELECTION),
                self.tune == "auto",
                "with --tune head, lora or full",
            ),
            (("proximal_mu",), self.base != "fedprox", "with --base fedprox"),
            (("select_by",), self.average_rounds > 1, "without --average-rounds"),
            (("validation_fraction",), self.one_shot and not self.positive, "with --positive"),
            (("test_fraction",), self.holdout is not None, "without --holdout"),
        ):
            if idle:
                yield from ((key_of(name), remedy) for name in names if name in given)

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


def _obstacles_to_findings(run: Settings) -> Iterator[str]:
    """Yield each setting that needs one class for each image, with the reason and the remedy."""
    if run.one_shot:
        yield (
            "FedQ needs one class for each: it compares encoders by the means of classes that "
            "share no image. Use --method ga, or name one finding with --label-column."
        )
    if BASES[run.base].needs_one_class:
        yield f"--base {run.base} goes by an image's one class. Choose another base."
    if run.positive is not None:
        yield "each gets a threshold of its own. Leave --positive out."
    if run.select_by != "accuracy":
        yield "their macro AUROC chooses the round to keep. Leave --select-by out."


def _contradictions(run: Settings) -> Iterator[str]:
    """Yield a message for each pair of settings that cannot both hold."""
    for name in sorted(run.model_fields_set & run.of_other_methods):
        fix = {"model": "Use --encoders", "encoders": "Use --model"}.get(name, "Leave it out")
        yield (
            f"--{key_of(name)} does not apply to --method {run.method}. "
            f"{fix}, or change the method."
        )
    if run.resume and run.out is None:
        yield "--resume needs to know which run. Give its folder as --out."

    if run.specificity and run.sensitivity:
        yield (
            "One threshold cannot be set to both --specificity and --sensitivity. "
            "Give the one that matters more, and the report will show the other."
        )
    if run.positive is not None and (run.epsilon or run.readout == "none"):
        yield (
            f"--positive cannot work with {'--epsilon' if run.epsilon else '--readout none'}, "
            "under which the sites send no scores by class to set a threshold on. "
            "Leave one of them out."
        )
    if run.subgroups and run.readout == "none":
        yield "--readout none makes no classifier to test. Leave --subgroups out."

    base = BASES[run.base]
    if run.frozen and base.needs:
        yield (
            f"--base {run.base} cannot work with --tune head: it {base.needs}. "
            "Use --tune full, or choose another base."
        )
    if run.tune == "auto" and not run.closed_form:
        yield f"--tune auto chooses the base itself. Leave out --base {run.base}, or name a --tune."
    if run.closed_form and not run.frozen:
        yield (
            f"--base {run.base} fits a head to a frozen encoder. "
            "Use --tune head, or choose another base."
        )
    if run.batch_size < base.smallest_batch:
        yield (
            f"--base {run.base} compares the images of a batch. "
            f"Raise --batch-size to {base.smallest_batch} or more."
        )
    if run.average_rounds > run.rounds:
        yield (
            f"--average-rounds cannot be {run.average_rounds} in a run of {run.rounds} "
            "rounds. Lower it, or raise --rounds."
        )

    if run.epsilon is None and run.delta != DEFAULT_DELTA:
        yield "--delta has no effect without --epsilon. Set both, or neither."
    if run.readout == "none" and run.anchors is not None:
        yield "--readout none uses no anchors. Leave --anchors out."

    if run.secure_aggregation and run.obstacle_to_masks:
        yield (
            f"{run.obstacle_to_masks} works on what each single site sends, which "
            "--secure-aggregation hides. Leave one of them out."
        )
    if run.secure_aggregation and run.closed_form and run.rounds > 1:
        yield (
            "Under secure aggregation, --base discriminant has one round, because the same "
            "sums under several weights would give each site's away. Leave --rounds out, or "
            "train with --base fedavg, or add --no-secure-aggregation."
        )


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
