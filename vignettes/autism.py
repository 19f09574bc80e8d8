# %% [markdown]
# # Autism: does the adaptive plan really help children speak more?
#
# This redoes panel d of Figure 1 in Namkoong et al. (2020), on a simulator after Lu et
# al. (2016). Minimally verbal children start, at random, on behavioural therapy or on a
# speech device. After 12 weeks a clinician may add the device for those who respond
# slowly to therapy. That second choice is the one that may be confounded.
#
# We compare *adaptive* (therapy, then the device) with *aac* (the device throughout) on
# utterances at week 36. The data are wide, so each step has its own formulas.

# %%
import matplotlib.pyplot as plt

import confsens as cs

study = cs.datasets.autism(5_000, confounding=2, effect=0.95)
baseline = "age + male + african_american + caucasian + hispanic + asian + y0"
formulas = {
    "propensity": ["a1 ~ 1", "a2 ~ a1"],
    "outcome": [f"y36 ~ {baseline}", f"y36 ~ {baseline} + y12"],
}
model = cs.DecisionModel(study.data, **formulas)
truth = [study.true_value(name) for name in study.policies]

# %% [markdown]
# ## Case 1: a gain that confounding made
#
# Clinicians favour the children who will gain most from the device, with Γ\* = 2. The
# adaptive plan is truly the worse one, yet it has the higher estimate, as in the paper.

# %%
bounds = cs.policy_bounds(
    model,
    study.policies,
    gamma=2,
    confounded=2,
    bound=["tight", "namkoong", "naive"],
    n_boot=199,
)
table = bounds.tidy()[["policy", "bound", "estimate", "lower", "upper"]]
print(table.assign(truth=table.policy.map(study.true_value)).round(2))

ax = bounds.plot()
ax.plot(truth, range(2), "k|", markersize=60)
ax.set_title("Autism at Γ = 2; black bars are the true values")
plt.show()

# %% [markdown]
# The `tight` lower bound lands on the truth, to sampling error, because this confounder
# is the worst that Γ = 2 allows. *aac* has no width: its second step offers no choice.

# %%
contrast = cs.compare_policies(model, study.policies, baseline="aac", confounded=2)
print(contrast.critical_gamma().round(2))

# %% [markdown]
# ## Case 2: a real gain
#
# Now adding the device helps more, and nothing is hidden. An analyst cannot know that,
# but can see how much confounding the gain would survive. In the population the
# critical Γ is 2.57.

# %%
study = cs.datasets.autism(5_000, confounding=1, effect=2.6)
model = cs.DecisionModel(study.data, **formulas)
contrast = cs.compare_policies(model, study.policies, baseline="aac", confounded=2)
print(contrast.summary())
contrast.plot()
plt.show()

# %% [markdown]
# ## What may be concluded
#
# In both cases the usual estimate says that the adaptive plan wins. In the first, a
# slight preference of the clinicians is enough to explain that, and in fact it does. In
# the second, it would take one that more than doubles the odds. The critical Γ tells a
# fragile finding from a sturdier one. It does not tell how much confounding there is.
