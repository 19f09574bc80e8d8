# %% [markdown]
# # Diagnostics and choosing Γ: did job training raise earnings?
#
# LaLonde (1986) asked whether observational methods could recover the result of an
# experiment, the National Supported Work programme. We take its 185 trainees, as
# prepared by Dehejia and Wahba (1999), and compare their 1978 earnings with those of
# men in the Current Population Survey. The data come from the `causaldata` package.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from causaldata import cps_mixtape, nsw_mixtape

import confsens as cs

experiment = nsw_mixtape.load_pandas().data
survey = cps_mixtape.load_pandas().data
men = pd.concat([experiment[experiment.treat == 1], survey], ignore_index=True)
covariates = (
    "age + I(age**2) + educ + black + hisp + marr + nodegree"
    " + re74 + re75 + I(re74 == 0) + I(re75 == 0)"
)
formulas = f"treat ~ {covariates}", f"re78 ~ {covariates}"
model = cs.DecisionModel(men, *formulas)

# %% [markdown]
# ## First ask whom the data can speak for
#
# Most men in the survey are nothing like the trainees. An analysis of "train everyone"
# would raise an `OverlapError`. `diagnose` shows why.

# %%
print(
    cs.diagnose(
        model, {"train all": cs.always(1), "train none": cs.always(0)}
    ).summary()
)

# %% [markdown]
# ## Then ask a question that they can answer
#
# The effect on the trainees needs only untrained men who resemble them.

# %%
effect = cs.treatment_effect(model, 1, 0, target="treated", gamma=[1, 1.5, 2, 3, 4.5])
print(effect.summary())

# %% [markdown]
# - **ESS** is the effective sample size. There are thousands of controls, but their
#   weights make them worth far fewer.
# - **mean wt** is near 1 when the propensity model is right.
# - **unsupported** is the share of decisions for which only the outcome model speaks.
# - **Light tail** asks whether one man drives the standard error.
# - **Basis fit** asks whether the worst case depends on the covariates in a way that
#   `basis`, by default the outcome formula, misses.
# - **Worst case** counts the men who in effect carry the bound. It falls as Γ grows.
#
# ## Clipping weights trades variance for bias
#
# `min_propensity` puts a floor under the probabilities that weights divide by. No
# interval covers the bias, so the diagnostics show how far the estimate moved.

# %%
clipped = cs.DecisionModel(men, *formulas, min_propensity=0.3)
result = cs.treatment_effect(clipped, 1, 0, target="treated")
print(result.diagnostics.clipping.round(0))

# %% [markdown]
# ## Choosing Γ
#
# No statistic gives Γ. Ask who made the decision, and what they knew that the records
# lack. Then use recorded covariates to get a feel for the scale.

# %%
known = cs.benchmark_gamma(model, ["educ", "nodegree", "marr", ["re74", "re75"]])
print(known.summary())
effect.plot(benchmarks=known)
plt.show()

# %%
trial = cs.DecisionModel(experiment, "treat ~ 1", "re78 ~ 1", folds=1)
print(
    cs.treatment_effect(trial, 1, 0)
    .tidy()[["estimate", "ci_lower", "ci_upper"]]
    .round()
)

# %% [markdown]
# ## What may be concluded
#
# These records cannot say what training would do for men at large. For the trainees the
# estimate is a gain, but sampling error alone could explain it, and so could a hidden
# factor much weaker than being married. It is the experiment, just above, that gives
# reason to believe in it.
