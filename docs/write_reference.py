"""Write the reference from the docstrings: python docs/write_reference.py [file]."""

import inspect
import sys
from annotationlib import Format
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

import confsens as cs
from confsens.api.result import Diagnostics
from confsens.datasets.simulation import Simulation
from confsens.reporting.summary import Summary

ANALYSES = [
    cs.policy_bounds,
    cs.compare_policies,
    cs.policy_value,
    cs.treatment_effect,
    cs.estimate_risk,
    cs.learn_policy,
    cs.benchmark_gamma,
    cs.diagnose,
    cs.check_balance,
]
RESULTS = [inspect.get_annotations(f)["return"] for f in ANALYSES]
SECTIONS = {
    "Cohorts": [cs.build_person_periods, cs.stack_trials],
    "Models": [cs.DecisionModel, cs.pooled, cs.logged, cs.sklearn],
    "Policies": [
        cs.always,
        cs.rule,
        cs.stochastic,
        cs.from_table,
        cs.from_column,
        cs.from_array,
        cs.from_estimator,
        cs.mix_policies,
        cs.observed,
        cs.by_step,
        cs.allow_grace_period,
        cs.load_policy,
        cs.Policy,
    ],
    "Analyses": [*ANALYSES, cs.pool_imputations],
    "Results": [*RESULTS, Diagnostics, Summary],
    "Simulators": [
        cs.datasets.sepsis,
        cs.datasets.autism,
        cs.datasets.compounding,
        cs.datasets.icu,
        Simulation,
    ],
    "Errors and warnings": [
        item
        for item in vars(cs).values()
        if inspect.isclass(item) and issubclass(item, Exception)
    ],
}
INTERNAL = {
    "add_findings",
    "branches",
    "build_blocks",
    "build_evaluator",
    "check_evaluation",
    "compute_probabilities",
    "evaluate_policy",
    "evaluate_step",
    "from_analysis",
    "get_learning_folds",
    "issue_warnings",
    "list_references",
}


def format_signature(name, function):
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(
            function, annotation_format=Format.STRING
        ).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def iterate_description(item):
    doc = NumpyDocString(inspect.getdoc(item))
    yield from ("\n".join(doc[part]) for part in ("Summary", "Extended Summary"))
    for part in ("Parameters", "Attributes", "Returns"):
        entries = [
            "- "
            + ("Returns " if part == "Returns" else f"`{entry.name}` ")
            + (f"*{entry.type}*. " if entry.type else "")
            + "\n  ".join(entry.desc)
            for entry in doc[part]
        ]
        yield "\n".join(entry.rstrip() for entry in entries)
    yield from ("\n".join(doc[part]) for part in ("Notes", "References"))
    if doc["Examples"]:
        yield "\n".join(["```pycon", *doc["Examples"], "```"])


def iterate_members(cls):
    """Each public member that the class defines, and a pointer to those it inherits."""
    inherited = []
    for name, member in inspect.getmembers(cls):
        is_member = inspect.isfunction(member) or isinstance(member, property)
        if name.startswith("_") or name in INTERNAL or not is_member:
            continue
        owner = next(base for base in cls.__mro__ if name in vars(base))
        if owner is not cls and owner in RESULTS:
            inherited.append(f"`{name}` is as in `{owner.__name__}`.")
            continue
        title = name if isinstance(member, property) else format_signature(name, member)
        yield f"#### `{title}`"
        yield from iterate_description(member)
    yield " ".join(inherited)


def iterate_paragraphs():
    yield "# Reference"
    yield "Written from the docstrings by `python docs/write_reference.py`."
    for title, items in SECTIONS.items():
        names = [item.__name__ for item in items]
        yield f"**{title}:** " + ", ".join(f"[{n}](#{n.lower()})" for n in names)
    for title, items in SECTIONS.items():
        yield f"## {title}"
        for item in items:
            yield f"### {item.__name__}"
            if inspect.isfunction(item) or item is cs.DecisionModel:
                yield f"`{format_signature(item.__name__, item)}`"
            yield from iterate_description(item)
            if inspect.isclass(item):
                yield from iterate_members(item)


if __name__ == "__main__":
    listed = {item.__name__ for items in SECTIONS.values() for item in items}
    if missing := set(cs.__all__) - listed - {"datasets"}:
        sys.exit(f"Add these public names to SECTIONS: {sorted(missing)}")
    page = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "reference.md")
    page.write_text(
        "\n\n".join(filter(None, iterate_paragraphs())) + "\n", encoding="utf-8"
    )
