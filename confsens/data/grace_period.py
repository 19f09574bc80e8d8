"""The state of a grace period in each episode, as a function of its history."""

from dataclasses import replace

import numpy as np

from confsens.arrays import BoolArray, IntArray
from confsens.data.actions import find_action_code
from confsens.data.conditions import ConditionEvaluator
from confsens.errors import PolicyError
from confsens.formula.history import HistoryView
from confsens.frame.columns import factorize_column
from confsens.spec.policies import GracePeriod, Observed, Policy
from confsens.spec.validation import format_items


class GracePeriodTracker:
    """Tracks one grace period over increasing steps.

    An episode's history is read only once the policy is required for it, so a nested
    grace period accepts missing values in the episodes that never reach its branch.
    """

    def __init__(
        self,
        policy: GracePeriod,
        conditions: ConditionEvaluator,
        allows_missing: bool = False,
    ) -> None:
        self._policy, self._conditions = policy, conditions
        self._allows_missing = allows_missing
        self._context = context = conditions.context
        if len(policy.conditions) > len(context.specs):
            raise PolicyError(
                f"The grace period has {len(policy.conditions)} conditions, but the "
                f"data end at step {len(context.specs)}. Remove the extra entries."
            )
        if find_action_code(policy.action.action, context.action_labels) is None:
            raise PolicyError(
                f"The grace period requires the action {policy.action.action!r}, which "
                "never occurs in the data. The actions are "
                f"{format_items(context.action_labels)}."
            )
        n_episodes = context.history.timeline.n_episodes
        self._next_steps = np.zeros(n_episodes, dtype=np.intp)
        # Decisions since the condition first held, including the latest one.
        self._decision_counts = np.zeros(n_episodes, dtype=np.intp)
        self._is_taken_earlier = np.zeros(n_episodes, dtype=bool)
        self._is_taken = np.zeros(n_episodes, dtype=bool)

    def list_branches(
        self, step: int, required_mask: BoolArray | None
    ) -> list[tuple[Policy, BoolArray]]:
        """Return the policy of each phase, with a mask of its decisions at `step`."""
        policy, phases = self._policy, self.compute_phases(step, required_mask)
        return [
            (policy.before, phases == 0),
            (Observed(), (phases > 0) & (phases <= policy.steps)),
            (policy.action, phases > policy.steps),
            (policy.after, phases < 0),
        ]

    def compute_phases(self, step: int, required_mask: BoolArray | None) -> IntArray:
        """Count the decisions since the condition first held, up to the deadline.

        The phase is −1 once the action has been taken.
        """
        episodes = self._context.history.timeline.get_episodes(step)
        is_required = np.zeros(len(self._next_steps), dtype=bool)
        is_required[episodes] = True if required_mask is None else required_mask
        for t in range(self._next_steps[is_required].min(initial=step), step + 1):
            self._update_state(t, is_required & (self._next_steps <= t))
        self._next_steps[is_required] = step + 1
        counts = np.minimum(self._decision_counts[episodes], self._policy.steps + 1)
        return np.where(self._is_taken_earlier[episodes], -1, counts)

    def _update_state(self, step: int, is_selected: BoolArray) -> None:
        """Add the decision at `step` to the state of the selected episodes."""
        history, conditions = self._context.history, self._policy.conditions
        episodes, view = history.timeline.get_episodes(step), history.build_view([step])
        is_selected, has_held = (
            is_selected[episodes],
            self._decision_counts[episodes] > 0,
        )
        if (condition := conditions[min(step, len(conditions) - 1)]) is not None:
            mask = is_selected & ~has_held & (not self._allows_missing)
            has_held |= self._conditions.evaluate_condition(
                condition, replace(view, required_mask=None if mask.all() else mask)
            )
        is_active = is_selected & has_held
        self._decision_counts[episodes] += is_active
        self._is_taken_earlier[episodes] |= is_active & self._is_taken[episodes]
        self._is_taken[episodes] |= is_active & self._find_action_rows(view, step)

    def _find_action_rows(self, view: HistoryView, step: int) -> BoolArray:
        column = self._context.specs[step].action
        codes, labels = factorize_column(view.get_values(column))
        code = find_action_code(self._policy.action.action, labels)
        return codes == (-1 if code is None else code)
