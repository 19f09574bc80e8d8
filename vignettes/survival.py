# %% [markdown]
# # Survival: does quitting smoking lower the risk of death?
#
# This is the analysis section of a cohort study, in the order that a paper reports it.
# NHEFS asked 1,629 American smokers in 1982 whether they had quit since 1971, and
# recorded their deaths for the next ten years. The data are from the National Center
# for Health Statistics, in the extract of Hernán and Robins's *Causal Inference: What
# If*, by way of the `causaldata` package.
#
# ## Cohort and models

# %%
import matplotlib.pyplot as plt
from causaldata import nhefs

import confsens as cs

cohort = nhefs.load_pandas().data
month_of_death = (cohort.yrdth - 83) * 12 + cohort.modth
cohort["months"] = month_of_death.where(cohort.death == 1, 120)

covariates = """sex + race + age + I(age**2) + education + exercise + active
    + smokeintensity + I(smokeintensity**2) + smokeyrs + I(smokeyrs**2)
    + wt71 + I(wt71**2)"""
model = cs.DecisionModel(
    cohort, f"qsmk ~ {covariates}", f"Surv(months, death) ~ {covariates}", horizon=120
)

# %% [markdown]
# ## Balance
#
# Those who quit were older, and age is the strongest predictor of death. Weighting by
# the propensity to quit brings every standardised difference below the usual 0.1.

# %%
balance = cs.check_balance(model, treated=1, control=0)
print(balance.summary())
balance.plot()
plt.show()

# %% [markdown]
# ## Risk over time
#
# The lines are the doubly robust risks had everyone quit, or nobody. The bands hold
# every curve that is possible if a hidden factor changed the odds of quitting by up to
# Γ = 1.5, and the dashes add sampling error.

# %%
arms = {"quit": cs.always(1), "continue": cs.always(0)}
curves = cs.estimate_risk(model, arms, gamma=[1, 1.5])
curves.plot()
plt.show()

# %% [markdown]
# ## The effect at ten years
#
# More of the quitters died, but the adjusted risks are almost equal.

# %%
effect = cs.treatment_effect(model, 1, 0, scale="ratio")
print(effect.build_table().round(3).iloc[0].to_string(float_format="{:g}".format))

# %% [markdown]
# The difference in restricted means puts that in months of life over the ten years.

# %%
difference = cs.estimate_risk(model, arms, 120, "continue", gamma=[1, 1.5, 2])
columns = ["gamma", "estimate", "lower", "upper", "ci_lower", "ci_upper"]
print(difference.compute_restricted_mean(120)[columns].round(1))

# %% [markdown]
# ## The hazard ratio, a quantile and one test
#
# The hazard ratio compares the two cumulative hazards by each time, so it does not
# assume proportional hazards. The p-value is for equal risks in all 120 months.

# %%
hazards = cs.estimate_risk(
    model, arms, baseline="continue", gamma=[1, 1.5], scale="hazard_ratio"
)
print(hazards.select_time(120).tidy()[columns].round(2))
print(hazards.compute_p_value().round(2))

# %% [markdown]
# Fewer than half died, so the medians are only known to exceed 120 months. These are
# the months by which a tenth would have died.

# %%
print(curves.compute_quantile(0.1)[["policy", *columns]])

# %% [markdown]
# ## Subgroups

# %%
cs.treatment_effect(model, 1, 0, scale="ratio", subgroups=["sex", "race"]).plot()
plt.show()

# %% [markdown]
# ## Sensitivity to hidden confounding
#
# There is no effect here to explain away. The question is the opposite one: people
# often quit because they fall ill, so could illness be hiding a benefit? Suppose that
# trials led us to expect a risk ratio of 0.75. `threshold=` asks how much confounding
# would make the data compatible with that.

# %%
ratio = cs.estimate_risk(model, arms, 120, "continue", [1, 1.5, 2], scale="ratio")
print(ratio.summary(threshold=0.75))

# %% [markdown]
# For scale, these are the odds ratios of quitting that some recorded covariates have.

# %%
print(cs.benchmark_gamma(model, ["age", "sex", "race"]).tidy().round(2))

# %% [markdown]
# A paper could conclude:
#
# > The ten-year risk of death was similar under quitting and under continuing. A risk
# > ratio of 0.75 lies just outside the interval, but a hidden factor no stronger than
# > sex could move the estimate there. These data therefore cannot exclude a substantial
# > benefit of quitting.
