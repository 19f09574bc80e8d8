# %% [markdown]
# # Sepsis: should antibiotics be given at once?
#
# This redoes panels a to c of Figure 1 in Namkoong et al. (2020), on the simulator of
# Oberst and Sontag (2019). A care team makes up to five decisions for each patient. At
# the first, it tends to give antibiotics to those with a good prognosis, which is not
# recorded. Γ\* is the true strength of that habit.
#
# The policies *with* and *without* antibiotics differ only at that first decision.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import confsens as cs

study = cs.datasets.sepsis(10_000, confounding=2)
model = study.model()
truth = [study.true_value(name) for name in study.policies]

# %% [markdown]
# ## Panel a: the values at Γ = Γ\* = 2
#
# Weighted importance sampling assumes that nothing is hidden. It flatters *with* and
# understates *without*, and its intervals miss the truth.

# %%
usual = cs.policy_value(model, study.policies, estimator="wis").tidy()
print(usual.assign(truth=truth).round(3).to_string(index=False))

# %%
bounds = cs.policy_bounds(
    model,
    study.policies,
    gamma=2,
    confounded=1,
    bound=["tight", "namkoong", "naive"],
    n_boot=199,
)
ax = bounds.plot()
ax.plot(truth, range(3), "k|", markersize=40)
ax.set_title("Sepsis at Γ = 2; black bars are the true values")
plt.show()

# %% [markdown]
# All three bounds hold the truth. As in the paper, the naive ones overlap and decide
# nothing, while the other two keep *with* above *without*.
#
# ## Panels b and c: how much confounding does the verdict survive?
#
# Now the data have Γ\* = 5. The critical Γ is where the lower bound of *with* meets the
# upper bound of *without*.

# %%
study = cs.datasets.sepsis(10_000, confounding=5)
pair = {name: study.policies[name] for name in ("with", "without")}
model = study.model()

_, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
paper = {"namkoong": 5.6, "naive": 1.75}
panels = {"namkoong": [1, 1.5, 2, 3, 4, 5, 6], "naive": [1, 1.25, 1.5, 1.75, 2]}
for ax, (bound, grid) in zip(axes, panels.items(), strict=True):
    cs.policy_bounds(model, pair, grid, confounded=1, bound=bound, n_boot=199).plot(ax)
    ax.axvline(paper[bound], color="black", linestyle=":")
    ax.set_title(f"{bound}; the paper's bounds cross at {paper[bound]} (dotted)")
plt.show()

# %% [markdown]
# The paper estimated the propensities by counting within each state, in sample. We try
# that recipe beside the true propensities, and beside a sample large enough to stand
# for the population.


# %%
def critical(model):
    result = cs.compare_policies(
        model,
        pair,
        baseline="without",
        confounded=1,
        bound=["naive", "namkoong", "tight"],
        n_boot=0,
    )
    return result.critical_gamma().set_index("bound").gamma


counted = study.model(
    propensity="action ~ C(state)", folds=1, on_no_overlap="extrapolate"
)
large = cs.datasets.sepsis(200_000, confounding=5).model()
table = {
    "paper": pd.Series(paper),
    "counted": critical(counted),
    "true propensities": critical(model),
    "200,000 patients": critical(large),
}
print(pd.DataFrame(table).round(2).to_string(na_rep=""))

# %% [markdown]
# ## What may be concluded
#
# Giving antibiotics at once beats withholding them unless the hidden prognosis changes
# the odds of that decision about four times. The naive bound gives up before Γ = 2.
#
# We do not reach the paper's 5.6. That figure is from one sample, and counting in
# sample tends to raise it, since a fit to few patients in each state understates the
# worst case. At Γ\* = 5 the honest answer is that these data cannot certify the
# verdict, although it happens to be true.
