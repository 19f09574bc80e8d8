"""The experiments of Namkoong et al. (2020), with negligible sampling error."""

import warnings

import confsens as cs
from benchmarks.tables import print_row

N_EPISODES = 1_000_000
BOUNDS = ["naive", "namkoong", "tight"]
OPTIONS = {"bound": BOUNDS, "n_boot": 0, "progress": False}


def iter_table_rows(simulate, step, bounds_arguments, critical_gamma_arguments):
    """Yield rows of bounds at Γ = 2 and of the critical Γ.

    The two quantities use separate simulations, each with its own arguments.
    """
    study = simulate(N_EPISODES, **bounds_arguments)
    first, second = list(study.policies)[:2]
    policies = {name: study.policies[name] for name in (first, second)}
    table = cs.policy_bounds(study.model(), policies, 2, step, **OPTIONS).tidy()
    model = simulate(N_EPISODES, **critical_gamma_arguments).model()
    contrast = cs.compare_policies(model, policies, second, 2, step, **OPTIONS)
    critical = contrast.critical_gamma().set_index("bound").gamma
    yield [simulate.__name__, first, second, "critical Γ"]
    yield ["---"] * 4
    yield ["truth", *(f"{study.true_value(name):.3f}" for name in policies), ""]
    ipw_estimates = table[table.bound == "naive"].estimate
    yield ["importance sampling", *(f"{value:.3f}" for value in ipw_estimates), ""]
    for bound in BOUNDS:
        bound_rows = table[table.bound == bound].itertuples()
        cells = [f"{row.lower:.3f} to {row.upper:.3f}" for row in bound_rows]
        yield [f"`{bound}`", *cells, f"{critical[bound]:.2f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", cs.ConfsensWarning)
    for experiment in (
        (cs.datasets.sepsis, 1, {"confounding": 2}, {"confounding": 5}),
        (cs.datasets.autism, 2, {"confounding": 2}, {"confounding": 1, "effect": 2.6}),
    ):
        for row in iter_table_rows(*experiment):
            print_row(*row)
        print()
