# %% [markdown]
# # A target trial: when should treatment start?
#
# A target trial is the randomised trial that we would have run. This one compares
# strategies for starting a drug that, once started, is never stopped. The data are two
# tables of dates, as a registry holds them. They are simulated, so the answer can be
# checked.
#
# | protocol | |
# |---|---|
# | eligibility | untreated at enrolment |
# | strategies | start by the visit after the marker exceeds 0.5, or usual care |
# | outcome | progression within a year, with death as a competing event |
# | contrast | the per-protocol hazard ratio, had nobody been lost |

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs


def simulate_registry(n, follows_protocol=False, loss_rate=0.015):
    rng, visits = np.random.default_rng(0), []
    age, marker = rng.normal(size=(2, n))
    treated, was_high = np.zeros((2, n), bool)
    start = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(700, size=n), "D")
    days, reason = np.full(n, 360), np.full(n, "study end", object)
    for month in range(12):
        is_followed = reason == "study end"
        is_visit = is_followed & ((rng.random(n) < 0.5) | (month == 0))
        updated = 0.8 * marker - 0.2 * treated + rng.normal(0.1, 0.6, n)
        marker = np.where(is_visit, updated, marker)
        starts = rng.random(n) < expit(0.6 * marker - 0.2 * age - 1)
        treated |= is_visit & (starts | (follows_protocol & was_high))
        was_high |= is_visit & (marker > 0.5)
        date = start + pd.to_timedelta(30 * month - rng.integers(10, size=n), "D")
        visit = {"id": range(n), "date": date, "marker": marker, "treated": 1 * treated}
        visits.append(pd.DataFrame(visit)[is_visit])
        rates = {
            "progression": np.exp(0.7 * marker + 0.3 * age - 1.2 * treated - 3),
            "death": np.exp(0.5 * age - 5.5),
            "lost": loss_rate * np.exp(0.4 * marker),
        }
        waits = rng.exponential(30, (3, n)) / (np.array([*rates.values()]) + 1e-12)
        has_ended = is_followed & (waits.min(axis=0) <= 30)
        days[has_ended] = 30 * month + np.ceil(waits.min(axis=0))[has_ended]
        reason[has_ended] = np.array([*rates])[waits.argmin(axis=0)][has_ended]
    people = pd.DataFrame({"id": range(n), "age": age, "start": start})
    people["end"] = start + pd.to_timedelta(days, "D")
    for event in ("progression", "death"):
        people[event] = people.end.where(reason == event)
    return people, pd.concat(visits).sort_values(["id", "date"])


people, visits = simulate_registry(12_000)
print(people.head(3).round({"age": 2}), end="\n\n")
print(visits[visits.id == 1].round({"marker": 2}))

# %% [markdown]
# ## From dates to periods
#
# Each 30-day period gets the last marker and treatment recorded by its start, so no
# visit informs a period that began before it. `measured` marks the periods that follow
# a visit.

# %%
rows = cs.build_person_periods(
    people,
    visits,
    episode="id",
    time="date",
    start="start",
    end="end",
    period="30D",
    events=["progression", "death"],
)
shown = ["period", "marker", "treated", "measured", "progression", "death", "censored"]
print(rows.loc[rows.id == 1, shown].round(2))

# %% [markdown]
# ## Models and strategies
#
# Treatment can start only at a visit, so only those rows hold a decision. The others
# still carry events and loss to follow-up. `allow_grace_period` counts visits: it
# leaves the first one above 0.5 to usual care, and requires the drug at the next. The
# other strategy, `observed()`, is the natural course.

# %%
follow_up = {
    "returns": "event",
    "competing": "death",
    "censoring": cs.pooled("censored ~ marker + treated"),
}
model = cs.DecisionModel(
    rows,
    cs.pooled("treated ~ marker + age + lag(treated, initial=0)"),
    "progression ~ marker + age",
    episode="id",
    time="period",
    decisions="measured == 1",
    **follow_up,
)
strategies = {
    "protocol": cs.allow_grace_period("marker > 0.5", action=1, steps=1),
    "usual care": cs.observed(),
}

# %% [markdown]
# Sicker patients start sooner. In every period, the weights must remove that.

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

last = curves.tidy().query("time == 12 and gamma == 1")
cohorts = [simulate_registry(200_000, x, loss_rate=0)[0] for x in (True, False)]
truth = [cohort.progression.notna().mean() for cohort in cohorts]
print(last[["policy", "estimate", "ci_lower", "ci_upper"]].assign(truth=truth).round(3))

# %% [markdown]
# ## A second design: sequential trials
#
# What does starting at this visit do, compared with leaving it until later? Every visit
# of an untreated person starts a six-month trial. Only its first row holds a decision,
# so the contrast is the intention-to-treat effect. A person is in several trials, and
# is therefore a cluster.

# %%
trials = cs.stack_trials(
    rows,
    "measured == 1 and cumulative(treated) == 0 and period <= 7",
    episode="id",
    time="period",
    max_steps=6,
)
trial_model = cs.DecisionModel(
    trials,
    "treated ~ marker + age",
    "progression ~ marker + age",
    episode="trial_episode",
    time="trial_time",
    cluster="id",
    decisions="trial_time == 1",
    **follow_up,
)
arms = {"start now": cs.always(1), "not now": cs.always(0)}
effect = cs.estimate_risk(trial_model, arms, [6], "not now", scale="hazard_ratio")
print(f"{trial_model.n_episodes:,} trial episodes")
print(effect.tidy()[["time", "estimate", "ci_lower", "ci_upper"]].round(2))

# %% [markdown]
# ## The protocol's hazard ratio, and its tipping point
#
# The ratio is that of the two strategies' cumulative hazards by month 12. Γ applies at
# every visit, and tilts only the decisions that the protocol overrules.

# %%
ratio = cs.estimate_risk(
    model, strategies, [12], "usual care", scale="hazard_ratio", **options
)
print(ratio.summary())
print(f"\nTrue hazard ratio: {np.log1p(-truth[0]) / np.log1p(-truth[1]):.3f}")

# %% [markdown]
# Hidden factors may drive loss to follow-up too. At each strength of those, the tipping
# point is the Γ of the decisions at which the hazard ratio could be 1.

# %%
print(ratio.compute_tipping_points(censoring_gamma=[1, 1.5, 2]).round(2))
ratio.plot_tipping_points(censoring_gamma=[1, 1.5, 2])
plt.show()

# %% [markdown]
# A paper would report the risks, the hazard ratio and the tipping points. It would add
# that with a competing event the ratio is of subdistribution hazards, and that the
# effect is that of this grace period as usual care fills it
# ([why](../docs/target-trials.md)).
