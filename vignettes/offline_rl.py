# %% [markdown]
# # From a log to a selected, bounded and stored policy
#
# A hospital has logged dosing decisions in intensive care: 750 patient states, 25 dose
# combinations, up to 20 decisions a stay, and survival as the reward. We learn a
# policy, choose among candidates on other patients, ask how much hidden confounding the
# choice could bear, and store it. The log is simulated, so we can check the answers.

# %%
import tempfile
from pathlib import Path

import pandas as pd

import confsens as cs

study = cs.datasets.icu(20_000)
log = study.data
print(log.iloc[:3, :8])

# %% [markdown]
# ## One table for all steps
#
# A table for each step would be mostly empty. `pooled` fits every step's outcome model
# on the transitions of all steps, which assumes that the state is all that matters.
# Half of the patients are for learning, and half for evaluation.

# %%
propensity = cs.logged("action", {a: f"probability_{a}" for a in range(25)})
training, test = (
    cs.DecisionModel(
        log[log.patient % 2 == half],
        propensity,
        cs.pooled("reward ~ C(state)"),
        episode="patient",
        time="step",
        terminal=True,
    )
    for half in (0, 1)
)

# %% [markdown]
# ## Learn
#
# With one categorical feature, a stationary Q rule is a table. It avoids doses that
# were rarely given in a state. This call warns, because importance weights cannot
# evaluate a policy that departs from practice 20 times.

# %%
table = cs.learn_policy(training, "~ C(state)", "q", stationary=True)
print(table.predict(pd.DataFrame({"state": [0, 375, 749]})))

# %% [markdown]
# Fitted Q evaluation can, because it weights states and actions, not whole histories.
# Its interval allows for any outcome in the cells that the test patients lack.

# %%
candidates = {
    "table": table,
    "1 in 5": cs.mix_policies([(0.2, table), (0.8, cs.observed())]),
    "admission": cs.by_step([table, cs.observed()]),
}
gain = study.true_value(table) - study.true_value("behaviour")
print(f"The table's true gain is {gain:.3f}.")

# %% [markdown]
# ## Select
#
# `select_policy` takes the best lower limit, among limits that hold for all candidates
# at once. It returns the baseline if none beats it.

# %%
comparison = cs.compare_policies(test, candidates, estimator="regression")
print(comparison.tidy()[["policy", "estimate", "ci_lower", "ci_upper"]].round(3))
print("Selected:", comparison.select_policy())

# %% [markdown]
# ## Bound
#
# That choice assumes that clinicians acted on the recorded state alone. Suppose that at
# admission they saw more. A bound needs importance weights, so we bound the cautious
# version, which follows the table at one decision in five.

# %%
bounds = cs.compare_policies(
    test, {"1 in 5": candidates["1 in 5"]}, gamma=[1, 1.25, 1.5], confounded=1
)
print(bounds.summary())
bounds.plot()

# %% [markdown]
# ## Store
#
# The file is JSON. It holds no patient's rows, and loading it runs no code.

# %%
with tempfile.TemporaryDirectory() as directory:
    path = Path(directory) / "dosing.json"
    table.to_json(path)
    deployed = cs.load_policy(path)
states = log[["state"]]
print(deployed.predict(states).equals(table.predict(states)))
