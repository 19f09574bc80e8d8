import numpy as np
import pandas as pd
import polars as pl
import pytest

import confsens as cs
from tests.oracles.target_trial import simulate_cohort

UNTREATED = "lag(A, initial=0) == 0"


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(150, 0).assign(
        t=lambda x: 10 * x.t, site=lambda x: x.id % 30
    )


def stack_rows(rows, eligible=UNTREATED, **options):
    return cs.stack_trials(rows, eligible, episode="id", time="t", **options)


@pytest.mark.parametrize("max_steps", [None, 2])
def test_trials_follow_the_definition(cohort, max_steps):
    expected, count = [], 0
    for _, person in cohort.groupby("id"):
        rows = person.to_dict("records")
        for start, first in enumerate(rows):
            if not start or not rows[start - 1]["A"]:
                count += 1
                expected += [
                    row | {"trial": first["t"], "trial_episode": count, "trial_time": t}
                    for t, row in enumerate(rows[start:][:max_steps], start=1)
                ]
    for rows in (cohort.sample(frac=1, random_state=0), pl.from_pandas(cohort)):
        stacked = stack_rows(rows, max_steps=max_steps)
        pd.testing.assert_frame_equal(stacked, pd.DataFrame(expected))


@pytest.mark.reference
def test_intention_to_treat_risks_match_trial_emulation(reference):
    rows = reference("trial_emulation_example.csv.gz")
    options = {"episode": "id", "time": "period"}
    full = cs.stack_trials(rows, "eligible == 1", **options)
    assert (len(full), full.trial_episode.max()) == (1_939_053, 22_710)
    # No event occurs in a trial's first row, where the package's smooth hazard is as
    # large as in the next. So its risks are those of step 7, and at step 6 only the
    # difference between the arms agrees.
    assert not full.outcome[full.trial_time == 1].any()
    terms = "trial + C(catvarA) + C(catvarB) + C(catvarC) + nvarA + nvarB + nvarC"
    model = cs.DecisionModel(
        cs.stack_trials(rows, "eligible == 1", max_steps=7, **options),
        f"treatment ~ {terms}",
        f"outcome ~ {terms}",
        episode="trial_episode",
        time="trial_time",
        cluster="id",
        decisions="trial_time == 1",
        returns="event",
        censoring=cs.pooled("~ 1"),
        folds=1,
    )
    table = cs.estimate_risk(model, {0: 0, 1: 1}, [7], interval="wald").tidy()
    assert (abs(table.estimate - [0.0276, 0.0213]) < table.std_error_lower).all()
    contrast = cs.estimate_risk(model, {1: 1}, 6, cs.always(0)).tidy().iloc[0]
    assert abs(contrast.estimate - (0.0213 - 0.0276)) < contrast.std_error_lower


def test_invalid_trials_are_refused(cohort):
    cases = {
        "eligible='L > 99' matches no row": lambda: stack_rows(cohort, "L > 99"),
        "Pass an initial value": lambda: stack_rows(cohort, "lag(A) == 0"),
        "max_steps must be": lambda: stack_rows(cohort, max_steps=0),
        "already has 'trial'": lambda: stack_rows(cohort.assign(trial=1)),
        "more than one row": lambda: stack_rows(pd.concat([cohort, cohort])),
        "'L' is missing": lambda: stack_rows(cohort.assign(L=np.nan), "L > 0"),
        "limit is": lambda: stack_rows(
            pd.DataFrame({"id": np.arange(60_000) % 30, "t": range(60_000)}).assign(
                x=1, y=1, z=1, w=1
            ),
            "x",
        ),
    }
    for message, call in cases.items():
        with pytest.raises(cs.ConfsensError, match=message):
            call()


def test_a_person_must_lie_in_one_cluster(cohort):
    def build_model(rows, cluster):
        names = {"episode": "trial_episode", "time": "trial_time", "cluster": cluster}
        return cs.DecisionModel(rows, "A ~ L", "Y ~ L", terminal=True, **names)

    stacked = stack_rows(cohort)
    with pytest.raises(cs.ConfsensError, match=r"too narrow\. Pass cluster='id'"):
        build_model(stacked, None)
    with pytest.raises(cs.DataError, match=r"cluster='copy' puts id \d+ in 4 clusters"):
        build_model(stacked.assign(copy=stacked.trial_episode), "copy")
    for cluster in (None, "trial", "trial_episode"):
        with pytest.raises(cs.ConfsensError, match="the person's id as cluster="):
            build_model(pl.from_pandas(stacked), cluster)
    assert build_model(stacked, "site").n_episodes == stacked.trial_episode.max()
