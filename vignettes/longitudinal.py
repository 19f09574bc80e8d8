# %% [markdown]
# # Your own longitudinal data: should the sicker patients be treated?
#
# This walks from a table of visits to a verdict. The clinic is simulated, so that the
# answer can be checked. Patients come up to three times. Treatment lowers severity but
# has side effects, some patients recover and are discharged, and the sicker ones tend
# to stop coming.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs


def clinic(n, policy=None):
    """Simulate usual care with drop-out, or a policy with none."""
    rng = np.random.default_rng(0)
    age, severity = rng.normal(60, 10, n), rng.normal(2, 1, n)
    treated, present, visits = np.zeros(n), np.ones(n, dtype=bool), []
    for month in (0, 3, 6):
        treated = rng.random(n) < expit(0.5 * (severity - 2) + treated - 0.5)
        treated = policy(severity) if policy else treated
        after = severity * (1 - 0.4 * treated) + rng.normal((age - 60) / 50, 0.5)
        lost = (rng.random(n) < expit(severity - 4.5)) & (policy is None)
        recovered = (after < 0) & ~lost
        visit = {
            "patient": np.arange(n),
            "month": month,
            "age": age,
            "severity": severity,
            "drug": np.where(treated, "yes", "no"),
            "symptoms": np.where(lost, np.nan, after + treated),
            "lost": lost,
            "recovered": recovered,
        }
        visits.append(pd.DataFrame(visit)[present])
        severity, present = after, present & ~lost & ~recovered
    return pd.concat(visits).sort_values(["patient", "month"], ignore_index=True)


visits = clinic(5_000)
print(visits.head(7).round(2))

# %% [markdown]
# ## Declare the data
#
# Long data have a row for each decision: what was known, the action, and the reward
# that followed. Episodes here differ in length, and confsens will not guess why.

# %%
propensity = "drug ~ severity + age + lag(drug, initial='no')"
outcome = "symptoms ~ severity + age"
layout = {"episode": "patient", "time": "month", "higher_is_better": False}
try:
    cs.DecisionModel(visits, propensity, outcome, **layout)
except cs.ConfsensError as error:
    print(error)

# %% [markdown]
# A recovery is a real ending, after which nothing more is owed. Drop-out hides symptoms
# that went on. `terminal` marks the first, and `censoring` models the second. `pooled`
# shares one fit among the steps. Besides `lag`, formulas can use `first(column)` and
# `cumulative(column)`.

# %%
model = cs.DecisionModel(
    visits,
    cs.pooled(propensity),
    outcome,
    terminal="recovered",
    censoring=cs.pooled("lost ~ severity"),
    **layout,
)
print(model.summary())

# %% [markdown]
# ## Declare the policies, and value them
#
# Each value is the sum of symptoms had nobody dropped out. That includes usual care.

# %%
policies = {
    "always": cs.always("yes"),
    "if severe": cs.rule("severity > 1.5", then="yes", otherwise="no"),
    "usual care": cs.observed(),
}
values = cs.policy_value(model, policies).tidy()
print(values.round(2))

for name, rule in {"always": np.isfinite, "if severe": lambda s: s > 1.5}.items():
    print(f"Truth for {name}: {clinic(500_000, rule).symptoms.sum() / 500_000:.2f}")

# %% [markdown]
# ## Ask what hidden confounding could do
#
# Suppose that any of the three decisions may have rested on something unrecorded.

# %%
result = cs.compare_policies(
    model,
    {"if severe": policies["if severe"]},
    gamma=[1, 1.5, 2, 3, 4],
    confounded="all",
)
print(result.summary())
result.plot()
plt.show()

# %% [markdown]
# ## The same study with a row for each patient
#
# Wide data take a list of formulas, one for each step, and each names that step's own
# columns. A missing action means that there was no decision, but that step's reward
# still counts, so the symptoms after a recovery must be filled in as 0.

# %%
wide = visits.pivot(index="patient", columns="month")
wide.columns = [f"{name}{month}" for name, month in wide.columns]
wide_model = cs.DecisionModel(
    wide.fillna({"symptoms3": 0, "symptoms6": 0}),
    [
        "drug0 ~ severity0 + age0",
        "drug3 ~ severity3 + age0 + drug0",
        "drug6 ~ severity6 + age0 + drug3",
    ],
    [f"symptoms{month} ~ severity{month} + age0" for month in (0, 3, 6)],
    censoring=[f"lost{month} ~ severity{month}" for month in (0, 3, 6)],
    returns="sum",
    higher_is_better=False,
)
if_severe = cs.by_step([cs.rule(f"severity{m} > 1.5", "yes", "no") for m in (0, 3, 6)])
print(cs.policy_value(wide_model, {"if severe": if_severe}).tidy().round(2))

# %% [markdown]
# ## What may be concluded
#
# Treating when severity is above 1.5 lowers total symptoms by about 0.8 against usual
# care, and both layouts recover the simulated truth. To overturn that, something
# unrecorded would have to change the odds of each decision more than three times. The
# conclusion also rests on severity explaining who drops out, which Γ does not cover.
