"""The text and the table of risk curves."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from confsens.data.preprocessing import FormulaContext
from confsens.reporting import conclusions, header
from confsens.reporting.conclusions import Subject, Wording

_MAX_LISTED_TIMES = 6
_SPREAD_TIMES = 4


@dataclass(frozen=True)
class RiskWording:
    """The names in a result. `baseline` holds one name for contrasts, or none."""

    names: tuple[Hashable, ...]
    baseline: tuple[Hashable, ...]
    event: str
    time_label: str
    higher_is_better: bool
    effect_scale: str

    @classmethod
    def from_context(
        cls,
        context: FormulaContext,
        names: Sequence[Hashable],
        baseline: Sequence[Hashable],
        higher_is_better: bool,
        effect_scale: str,
    ) -> Self:
        return cls(
            tuple(names),
            tuple(baseline),
            header.format_event_name(context),
            header.format_time_name(context),
            higher_is_better,
            effect_scale,
        )

    @property
    def title(self) -> str:
        return f"Risk of {self.event} over time"

    @property
    def axis_label(self) -> str:
        if not self.baseline:
            return f"Risk of {self.event}"
        return f"Risk {self.effect_scale} for {self.event}, against {self.baseline[0]}"

    def describe_time(self, time: float) -> Wording:
        """Return the wording of the bounds at one `time`."""
        suffix = header.format_horizon(self.time_label, time)
        subjects: Sequence[Subject | None] = [
            Subject(f"the risk of {self.event} under {name!r}") for name in self.names
        ]
        if self.baseline:
            subjects = conclusions.describe_contrasts(
                self.names,
                self.baseline[0],
                "",
                self.higher_is_better,
                self.effect_scale,
            ).subjects
        return Wording(
            self.title,
            f"{self.axis_label} {suffix}",
            tuple(_add_horizon(subject, suffix) for subject in subjects if subject),
            self.higher_is_better,
        )


def describe_curves(
    context: FormulaContext,
    times: Sequence[float],
    baseline: Sequence[Hashable],
    higher_is_better: bool,
    effect_scale: str,
) -> header.KeyValuePairs:
    ends = [f"{time:g}" for time in (times[0], times[-1])]
    if context.specs[0].outcome.duration is None:
        steps = (int(times[0]) - 1, int(times[-1]) - 1)
        ends = [f"step {t + 1}{header.format_step_time(context, [t])}" for t in steps]
    text = f"{len(times):,}, from {ends[0]} to {ends[1]}" if len(times) > 1 else ends[0]
    pairs = [("Times", text + "; tidy() has all" * (len(times) > _MAX_LISTED_TIMES))]
    for name in baseline:
        pairs += conclusions.describe_contrast(name, "", higher_is_better, effect_scale)
    return pairs


def select_listed_times(times: Sequence[float]) -> list[float]:
    """Return all of a few `times`, or else some that are evenly spread."""
    if len(times) <= _MAX_LISTED_TIMES:
        return list(times)
    targets = times[-1] * np.arange(1, _SPREAD_TIMES + 1) / _SPREAD_TIMES
    nearest = np.abs(np.subtract.outer(targets, times)).argmin(axis=1)
    return [times[index] for index in np.unique(nearest)]


def _add_horizon(subject: Subject, suffix: str) -> Subject:
    claims = subject.claims_at_null
    return replace(
        subject,
        text=f"{subject.text} {suffix}",
        claims_at_null=claims and (f"{claims[0]} {suffix}", f"{claims[1]} {suffix}"),
    )
