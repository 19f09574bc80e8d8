# %% [markdown]
# # Effects and a learned policy: who should be paid to collect an HIV result?
#
# In rural Malawi, Thornton (2008) offered people cash to collect the result of an HIV
# test. The data come from the `causaldata` package. The offers were random, so the
# bounds here ask how much a flaw in the randomisation could matter. People live in
# villages, which we declare as clusters. Many rows record no offer or no outcome, and
# we leave them out.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from causaldata import thornton_hiv

import confsens as cs

people = thornton_hiv.load_pandas().data.rename(
    columns={"distvct": "distance", "villnum": "village", "got": "collected"}
)
people["offer"] = pd.cut(people.tinc, [-1, 0, 1, 3], labels=["none", "small", "large"])
options = {"cluster": "village", "missing": "drop"}
model = cs.DecisionModel(
    people, "offer ~ distance + age", "collected ~ distance + age", **options
)

# %% [markdown]
# ## The average effect
#
# Four estimators that lean on different models agree.

# %%
average = cs.treatment_effect(
    model, "small", "none", estimator=["dr", "ipw", "wis", "regression"]
)
print(average.tidy()[["bound", "estimate", "ci_lower", "ci_upper"]].round(3))

# %%
on_treated = cs.treatment_effect(model, "small", "none", "treated", gamma=[1, 2, 4])
print(on_treated.summary())

# %% [markdown]
# ## Does it depend on the distance to the clinic?

# %%
effect = cs.treatment_effect(model, "small", "none", by="~ distance", gamma=[1, 1.5])
predicted = effect.predict(pd.DataFrame({"distance": [1, 4]}, index=["1 km", "4 km"]))
print(
    predicted[["gamma", "estimate", "lower", "upper", "ci_lower", "ci_upper"]].round(2)
)
effect.plot()
plt.show()

# %% [markdown]
# ## Learning whom to pay
#
# Cash is not free. Say that a small offer is worth making if it raises the probability
# of collecting by 0.06, and a large one if it adds 0.2. Costs are on the outcome's
# scale.

# %%
cost = {"small": 0.06, "large": 0.2}
tree = cs.learn_policy(model, "~ distance + age", depth=2, cost=cost)
print(tree.summary())
tree.plot()
plt.show()

# %% [markdown]
# A tree always finds some split, so compare it with the simple policies. On these data
# each person is evaluated by a tree that was learned without their village. The
# tree's own summary is net of costs, but `policy_value` knows only the outcome, so we
# subtract them from it.

# %%
people["net"] = people.collected - people.offer.map({"none": 0, **cost}).astype(float)
net_model = cs.DecisionModel(
    people, "offer ~ distance + age", "net ~ distance + age", **options
)
simple = {offer: cs.always(offer) for offer in ("none", "small", "large")}
values = cs.policy_value(net_model, {"tree": tree, **simple})
print(values.tidy().round(3), *values.diagnostics.notes[:1], sep="\n\n")

# %% [markdown]
# ## A policy that allows for confounding
#
# With `gamma` above 1 the tree maximises the lower bound. It may then leave a decision
# as it was made, which no confounding can bias. If the confidence limit on its
# worst-case gain is not positive, `learn_policy` returns usual practice instead.

# %%
robust = cs.learn_policy(model, "~ distance + age", depth=1, gamma=3)
print(robust)
gain = robust.tidy()
print(gain[["gamma", "lower", "upper", "ci_lower", "ci_upper"]].round(3))

# %% [markdown]
# ## What may be concluded
#
# A small offer raises collection by about 38 points, near the clinic and far from it,
# and only a gross failure of the randomisation could explain that away. Net of costs,
# the tree does no better than making everyone the same offer, so its splits should not
# be read as findings. The rule to take away is the simple one: make an offer.
