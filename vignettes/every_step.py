# %% [markdown]
# # What if every decision is confounded?
#
# Section 3 of Namkoong et al. (2020) has an example in which no action does anything. A
# hidden trait decides the outcome, 0 or 1, and tilts every decision by Γ = 4. Every
# policy is worth 0.5. But those who always took action 1 mostly have the trait, and
# more so with each step.
#
# We value *always* in three ways: as usual, allowing for the first decision, and
# allowing for all of them.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import confsens as cs

rows = {}
for steps in range(1, 7):
    model = cs.datasets.compounding(200_000, steps, confounding=4).model()
    first = cs.policy_bounds(model, cs.always(1), 4, confounded=1).tidy().iloc[0]
    every = cs.policy_bounds(model, cs.always(1), 4, confounded="all").tidy().iloc[0]
    rows[steps] = {
        "usual estimate": first.estimate,
        "bound, step 1": first.lower,
        "bound, all steps": every.lower,
        "its 95% limit": every.ci_lower,
    }
table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("steps")
print(table.round(3).to_string())

# %%
ax = table.iloc[:, :3].plot(marker="o", ylabel="Value of always taking action 1")
ax.axhline(0.5, color="black", linestyle=":", label="truth")
ax.legend()
plt.show()

# %% [markdown]
# ## When later decisions are less open to doubt
#
# If later decisions follow a protocol more closely, `gamma_power` gives them a weaker
# Γ. Here that belief is false, so the lower bound is above the truth.

# %%
model = cs.datasets.compounding(200_000, 3, confounding=4).model()
result = cs.policy_bounds(
    model, cs.always(1), [1, 2, 4], confounded="all", gamma_power={2: 0.5, 3: 0.5}
)
print(result.tidy()[["gamma", "lower", "upper", "ci_lower", "ci_upper"]].round(3))

# %% [markdown]
# ## What may be concluded
#
# A bound protects only the steps that you name. If one unrecorded trait could sway
# every decision, use `confounded="all"`: here it reaches the truth at every horizon,
# while the one-step bound drifts away with the usual estimate. The price is width,
# which grows quickly with the steps. [The derivation](../docs/several-steps.md) says
# what this bound assumes and when it is sharp.
