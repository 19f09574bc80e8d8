# %% [markdown]
# # A target trial: when should treatment start?
#
# A target trial is the randomised trial that we would have run. This one compares
# strategies for starting a drug that, once started, is never stopped. The cohort is
# simulated, so the answer can be checked.
#
# | protocol | |
# |---|---|
# | eligibility | untreated at the first of five visits |
# | strategies | start within one visit of the marker exceeding 0.5, or usual care |
# | outcome | progression by the fifth visit, with death as a competing event |
# | contrast | the per-protocol risk difference and ratio, had nobody been lost |

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs


def simulate_cohort(n, follows_protocol=False, loss_rate=0.05):
    rng, visits = np.random.default_rng(0), []
    age, marker = rng.normal(size=(2, n))
    treated, was_eligible, is_followed = np.zeros((3, n), bool) | [[0], [0], [1]]
    for visit in range(1, 6):
        starts, lost, died, progressed = rng.random((4, n))
        treated = treated | (starts < expit(0.6 * marker - 0.2 * age - 1.2))
        treated = treated | (follows_protocol & was_eligible)
        was_eligible = was_eligible | (marker > 0.5)
        lost = lost < loss_rate * 2 * expit(marker)
        died = died < expit(0.5 * age - 4)
        progressed = progressed < expit(0.7 * marker + 0.3 * age - 1.2 * treated - 2)
        columns = {
            "age": age,
            "marker": marker,
            "treated": 1 * treated,
            "lost": 1 * lost,
            "died": np.where(lost, np.nan, died),
            "progression": np.where(lost | died, np.nan, progressed),
        }
        rows = pd.DataFrame({"id": range(n), "visit": visit, **columns})
        visits.append(rows[is_followed == 1])
        is_followed = is_followed & ~(lost | died | progressed)
        marker = 0.7 * marker - 0.3 * treated + rng.normal(0.2, 0.7, n)
    return pd.concat(visits)


cohort = simulate_cohort(12_000)
print(cohort[cohort.id < 2].sort_values(["id", "visit"]).round(2))

# %% [markdown]
# ## Models and strategies
#
# Within a row, treatment comes first, then loss to follow-up, death and progression.
# `allow_grace_period` leaves the first visit above 0.5 to usual care, and requires the
# drug at the next. The other strategy, `observed()`, is the natural course.

# %%
model = cs.DecisionModel(
    cohort,
    cs.pooled("treated ~ marker + age + lag(treated, initial=0)"),
    "progression ~ marker + age",
    episode="id",
    time="visit",
    returns="event",
    competing="died",
    censoring=cs.pooled("lost ~ marker + treated"),
)
strategies = {
    "protocol": cs.allow_grace_period("marker > 0.5", action=1, steps=1),
    "usual care": cs.observed(),
}

# %% [markdown]
# ## Balance
#
# Sicker patients start sooner. At every visit, the weights must remove that.

# %%
cs.check_balance(model, strategies["protocol"], strategies["usual care"]).plot()
plt.show()

# %% [markdown]
# ## Risk of progression
#
# The simulator gives the truth. Those who deviate from the protocol leave its risk set.

# %%
options = {"gamma": [1, 1.5], "confounded": "all"}
curves = cs.estimate_risk(model, strategies, **options)
curves.plot()
plt.show()

last = curves.tidy().query("time == 5 and gamma == 1")
truth = [simulate_cohort(200_000, x, 0).progression.sum() / 200_000 for x in (1, 0)]
print(last[["policy", "estimate", "ci_lower", "ci_upper"]].assign(truth=truth).round(3))

# %% [markdown]
# ## The effect, and its sensitivity to hidden confounding
#
# Γ applies at every visit. It tilts only the decisions that the protocol overrules.

# %%
difference = cs.estimate_risk(model, strategies, [3, 5], "usual care", **options)
print(difference.summary())

# %%
ratio = cs.treatment_effect(model, *strategies.values(), scale="ratio")
print(ratio.tidy()[["estimate", "ci_lower", "ci_upper"]].round(2))
print(ratio.compute_e_value().round(2))

# %% [markdown]
# The two sensitivity statements differ in kind. The E-value supposes one confounder
# with a limited effect on both treatment and outcome. The critical Γ limits only its
# effect on each decision, and lets it determine the outcome.
#
# A paper would report the risks, their difference and ratio, and the summary's closing
# sentence. It would add that Γ does not cover loss to follow-up, and that the effect
# is that of this grace period as usual care fills it ([why](../docs/target-trials.md)).
