# %% [markdown]
# # Drop-out: how far can a randomised trial be trusted?
#
# Randomisation protects the choice of treatment, and not who stays. In this simulated
# trial a drug is meant to prevent relapse. It has side effects, and the patients who
# stop coming are those who feel a relapse on its way, which no column records. In
# truth the drug does nothing.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import confsens as cs

rng, n = np.random.default_rng(1), 6000
patients = pd.DataFrame(
    {"drug": rng.integers(2, size=n), "severe": rng.integers(2, size=n)}
)
relapse = rng.exponential(1 / (0.015 + 0.015 * patients.severe))
is_unwell = (relapse < 24) & (patients.drug == 1)
leaves = rng.exponential(
    1 / (0.012 * 1.8**patients.severe * np.where(is_unwell, 2.5, 1))
)
times = pd.DataFrame(
    {"relapse": relapse, "left": leaves, "study end": rng.uniform(18, 36, n)}
)
patients["months"], patients["status"] = times.min(axis=1), times.idxmin(axis=1)
print(pd.crosstab(patients.drug, patients.status))

# %% [markdown]
# ## The usual analysis, and its bounds
#
# The end of the study is planned, so `administrative=` exempts it from Γ. The row for
# Γ = 1 is the usual analysis, which assumes that severity and the arm explain who
# leaves. It finds a benefit.

# %%
model = cs.DecisionModel(
    patients,
    "drug ~ 1",
    "Surv(months, status == 'relapse') ~ severe",
    administrative="status == 'study end'",
    horizon=24,
)
effect = cs.treatment_effect(
    model, 1, 0, gamma=[1, 1.5, 2, 2.5], confounded="censoring"
)
print(effect.summary())

# %% [markdown]
# ## Is that much plausible?
#
# Recorded severity alone multiplies the hazard of leaving by about as much as the
# critical Γ. So an unrecorded symptom of the same strength could explain the benefit.

# %%
benchmarks = cs.benchmark_gamma(model, ["severe"], step="censoring")
print(benchmarks.tidy().round(2))
effect.plot(benchmarks=benchmarks)
plt.show()

# %% [markdown]
# ## Curves and months free of relapse
#
# The bands widen with time, as more of the risk belongs to those who have left.

# %%
arms = {"drug": cs.always(1), "placebo": cs.always(0)}
months = range(2, 25, 2)
curves = cs.estimate_risk(model, arms, months, gamma=[1, 2], confounded="censoring")
curves.plot()
plt.show()
print(
    curves.compute_restricted_mean(24)[["policy", "gamma", "lower", "upper"]].round(1)
)

# %% [markdown]
# ## The tipping point
#
# If the allocation could have been subverted too, or in an observational study, the two
# kinds of bias add up. Every pair of strengths in the shaded region overturns the
# benefit. The frontier ends on the horizontal axis at the critical Γ of drop-out alone.

# %%
print(effect.compute_tipping_points().round(2))
effect.plot_tipping_points()
plt.show()

# %% [markdown]
# [Drop-out](../docs/drop-out.md) covers missing outcomes and censoring over steps, and
# has the method.
