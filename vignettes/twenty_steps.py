# %% [markdown]
# # Twenty decisions, under both sensitivity models
#
# Patients are seen 20 times. At each visit a clinician may give a drug, which helps
# when symptoms are severe. Would a protocol that *always* treats severe symptoms beat
# current practice? The data are simulated, so we know the answer.
#
# At half of the visits a patient is exhausted, which is not recorded. It lowers
# well-being, and it makes treatment less likely, by an odds ratio of 1.5. So the drug
# looks better than it is.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs


def simulate_visits(n, follow_protocol=False):
    rng, visits = np.random.default_rng(0), []
    symptoms = rng.normal(size=n)
    for visit in range(20):
        is_severe, is_tired = symptoms > 1, rng.random(n) < 0.5
        log_odds = 2 * is_severe - 1 - np.log(1.5) * is_tired
        drug = (rng.random(n) < expit(log_odds)) | (follow_protocol & is_severe)
        wellbeing = 3 * drug * is_severe - symptoms - 3 * is_tired + rng.normal(size=n)
        columns = {"symptoms": symptoms, "drug": 1 * drug, "wellbeing": wellbeing}
        visits.append(pd.DataFrame({"id": range(n), "visit": visit, **columns}))
        symptoms = 0.3 * symptoms + rng.normal(size=n)
    return pd.concat(visits)


protocol_mean, practice_mean = (
    simulate_visits(100_000, follow).wellbeing.sum() / 100_000
    for follow in (True, False)
)
print(f"The true gain is {protocol_mean - practice_mean:.2f}.")

# %% [markdown]
# The protocol changes only the severe visits, and leaves the others as observed. That
# keeps the weights usable over 20 steps. A hidden factor could sway any visit, so
# `confounded="all"`.

# %%
history = "symptoms + I(symptoms > 1)"
model = cs.DecisionModel(
    simulate_visits(6_000),
    cs.pooled(f"drug ~ {history}"),
    f"wellbeing ~ {history}",
    episode="id",
    time="visit",
    repeats=1,
)
protocol = {"protocol": cs.rule("symptoms > 1", then=1, otherwise=cs.observed())}
options = {"gamma": [1, 1.25, 1.5], "confounded": "all"}
columns = ["gamma", "lower", "upper", "ci_lower", "ci_upper"]

# %% [markdown]
# ## Rosenbaum's Γ
#
# Γ compares two patients with the same record. Here they differ by up to Γ = 1.5, so
# the last row's interval is the one that should hold the truth.

# %%
rosenbaum = cs.compare_policies(model, protocol, **options)
print(rosenbaum.tidy()[columns].round(2))

# %% [markdown]
# ## The marginal Λ
#
# Λ compares one patient with the average of all who have that record. Exhaustion is
# new at each visit and affects half of them, so Λ is about √1.5 = 1.22: the middle row.
# A rare or a lasting trait could need up to Λ = 1.5. At the same number, Λ allows more
# confounding than Γ.

# %%
marginal = cs.compare_policies(model, protocol, sensitivity_model="marginal", **options)
print(marginal.summary())

# %%
marginal.plot()
plt.show()

# %% [markdown]
# ## A memoryless confounder
#
# So far the hidden factor could last, and so sway the whole future. Exhaustion is new
# at each visit, and leaves no trace in the next. Where that is known, the bounds are
# much narrower. The data can refute that assumption, but cannot confirm it.

# %%
memoryless = cs.compare_policies(
    model, protocol, confounder_type="memoryless", **options
)
print(memoryless.tidy()[columns].round(2))

# %% [markdown]
# ## What may be concluded
#
# The usual estimate overstates the gain, and each model's interval contains it at that
# model's true strength. The critical value applies at each of the 20 visits. Name the
# model whenever you quote one: [Γ and Λ](../docs/sensitivity-models.md) are not on the
# same scale.
