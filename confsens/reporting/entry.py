"""The lines of a summary about the origin and delayed entry."""

from confsens.data.context import FormulaContext
from confsens.models.fits import NuisanceFits
from confsens.reporting.summary import format_count


def describe_entry(
    context: FormulaContext, fits: NuisanceFits
) -> list[tuple[str, str]]:
    """Return the origin, the episodes that were never at risk, and the late entries."""
    lines, follow_up = [], fits.data.follow_up
    if (origin := context.settings.origin) is not None:
        lines.append(("Origin", f"risks are given survival to time {origin:g}"))
    if follow_up and follow_up.entry and fits.entry:
        count = int((follow_up.entry.times > follow_up.origin).sum())
        text = (
            f"{count:,} late, the last at {follow_up.entry.times.max():g}; weights for "
            f"survival to entry up to {fits.entry.values.max():.3g}"
        )
        lines.append(("Entry", text))
    if context.n_unexposed:
        text = format_count(context.n_unexposed, "more episode")
        lines.append(("Left out", f"{text} with no time at risk after the origin"))
    return lines
