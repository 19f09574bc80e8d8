# %% [markdown]
# # Quickstart: does quitting smoking lead to weight gain?
#
# NHEFS weighed American smokers in 1971 and again in 1982. Some had quit in between.
# The data are from the National Center for Health Statistics, in the extract of Hernán
# and Robins's *Causal Inference: What If*, by way of the `causaldata` package.
#
# A model declares who quit (the propensity) and what predicts the weight gained (the
# outcome), both as formulas.

# %%
from causaldata import nhefs_complete

import confsens as cs

smokers = nhefs_complete.load_pandas().data
covariates = (
    "sex + race + education + exercise + active + age + I(age**2)"
    " + smokeintensity + smokeyrs + wt71 + I(wt71**2)"
)
model = cs.DecisionModel(
    smokers,
    propensity=f"qsmk ~ {covariates}",
    outcome=f"wt82_71 ~ {covariates}",
    higher_is_better=False,
)

# %% [markdown]
# ## What if everyone had quit, or nobody?
#
# Nobody was told to quit at random, so something unrecorded may have driven both the
# choice and the weight. Γ is how far that could change the odds of quitting between two
# people with the same record. At Γ = 1 nothing is hidden, and the bounds meet.

# %%
policies = {"all quit": cs.always(1), "none quit": cs.always(0)}
bounds = cs.policy_bounds(model, policies, gamma=[1, 1.5, 2, 3])
print(bounds.summary())

# %% [markdown]
# ## How much confounding would erase the difference?
#
# The critical Γ is where the bound on the difference reaches 0. To give it a scale,
# `benchmark_gamma` measures recorded covariates in the same way. In a script, follow
# `plot()` with matplotlib's `plt.show()`.

# %%
contrast = cs.compare_policies(model, policies, "none quit", gamma=[1, 1.5, 2, 3, 4])
known = cs.benchmark_gamma(model, ["sex", "race", "smokeintensity"])
print(contrast.critical_gamma().round(2), known.tidy().round(2), sep="\n\n")
contrast.plot(benchmarks=known)

# %% [markdown]
# ## What may be concluded
#
# Had everyone quit, they would have gained about 3 kg more than had nobody. To erase
# that, a hidden factor would have to change the odds of quitting about three times,
# which is more than any of these three covariates does. Allowing for sampling error, a
# factor about as strong as race could leave the sign in doubt. The data cannot say
# whether such a factor exists.
