"""Conversion of a step's rule to and from the schema."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confsens.data.features import Features
from confsens.learning.policy import StepRule
from confsens.learning.rules import DEFER, LinearRule, TableRule, TreeRule
from confsens.learning.tree import Leaf, Split, Tree, list_leaves
from confsens.storage import schema
from confsens.storage.features import Functions, decode_features, encode_features
from confsens.storage.schema import (
    build_matrix,
    check_condition,
    check_unique,
    get_item,
)
from confsens.storage.values import decode_value, encode_value

MAX_TREE_DEPTH = 256
_SPLITS = (schema.LevelSplit, schema.ThresholdSplit)


def encode_step(step: StepRule) -> schema.Step:
    return schema.Step(
        encode_value(step.action),
        _encode_rule(step),
        encode_features(step.features),
        [
            schema.ActionCount(_encode_action(step, code), count)
            for code, count in step.option_counts.items()
        ],
    )


def decode_step(
    record: schema.Step, actions: tuple[Any, ...], functions: Functions
) -> StepRule:
    features = decode_features(record.features, functions)
    counts = {
        _decode_action(actions, x.action): x.row_count for x in record.action_counts
    }
    column = decode_value(record.action_column)
    hash(column)  # raises TypeError on a list
    step = StepRule(TreeRule(Leaf(DEFER)), features, column, actions, counts)
    rule = record.rule
    if isinstance(rule, schema.LinearRule):
        return _decode_linear_rule(step, rule)
    if isinstance(rule, schema.TableRule):
        level_counts = [len(levels) for levels in features.levels.values()]
        check_condition(
            level_counts == [len(rule.actions)] and len(features.names) == 1,
            "A table needs one categorical feature, and an action for each level.",
        )
        codes = [_decode_action(actions, action) for action in rule.actions]
        return replace(step, rule=TableRule(np.array(codes)))
    tree = _decode_tree(
        rule.nodes, features, lambda x: _decode_action(actions, x.action)
    )
    nodes = (rule.nodes[index] for index in _list_preorder(rule.nodes))
    sizes = tuple(x.row_count for x in nodes if isinstance(x, schema.ActionLeaf))
    return replace(step, rule=TreeRule(tree), leaf_sizes=sizes)


def _encode_rule(
    step: StepRule,
) -> schema.TreeRule | schema.LinearRule | schema.TableRule:
    rule, features = step.rule, step.features
    if isinstance(rule, TableRule):
        return schema.TableRule([_encode_action(step, code) for code in rule.actions])
    if isinstance(rule, TreeRule):
        leaves = (
            schema.ActionLeaf(_encode_action(step, leaf.action), size)
            for (_, leaf), size in zip(
                list_leaves(rule.tree), step.leaf_sizes, strict=True
            )
        )
        return schema.TreeRule(_encode_tree(rule.tree, features, leaves))
    guards = []
    for code, tree in rule.guards.items():
        leaves = (schema.GuardLeaf(bool(leaf.action)) for _, leaf in list_leaves(tree))
        nodes = _encode_tree(tree, features, leaves)
        guards.append(schema.Guard(_encode_action(step, code), nodes))
    rows = zip(rule.options, rule.coefficients.tolist(), strict=True)
    return schema.LinearRule(
        "highest" if rule.sign > 0 else "lowest",
        [schema.Option(_encode_action(step, code), x[0], x[1:]) for code, x in rows],
        guards,
        step.term_means.tolist(),
        step.term_stds.tolist(),
    )


def _decode_linear_rule(step: StepRule, rule: schema.LinearRule) -> StepRule:
    actions, features = step.action_labels, step.features
    options = tuple(_decode_action(actions, x.action) for x in rule.options)
    guarded_options = [_decode_action(actions, x.action) for x in rule.guards]
    check_unique(options, "options")
    check_unique(guarded_options, "guards")
    check_condition(set(guarded_options) <= set(options), "A guard has no option.")
    guards = {
        code: _decode_tree(guard.nodes, features, lambda leaf: int(leaf.allowed))
        for code, guard in zip(guarded_options, rule.guards, strict=True)
    }
    width = len(features.encoding.names)
    slopes = build_matrix([x.coefficients for x in rule.options], width, "coefficients")
    coefficients = np.column_stack([[x.intercept for x in rule.options], slopes])
    means, stds = build_matrix(
        [rule.column_means, rule.column_standard_deviations],
        width,
        "column_means and column_standard_deviations",
    )
    sign = 1.0 if rule.select == "highest" else -1.0
    linear_rule = LinearRule(options, coefficients, sign, guards)
    return replace(step, rule=linear_rule, term_means=means, term_stds=stds)


def _encode_action(step: StepRule, code: int) -> schema.Value:
    return None if code == DEFER else encode_value(step.action_labels[code])


def _decode_action(actions: Sequence[Any], record: schema.Value) -> int:
    return DEFER if record is None else _find_label(actions, record, "actions")


def _find_label(labels: Sequence[Any], record: schema.Value, name: str) -> int:
    label = decode_value(record)
    check_condition(label in labels, f"{label!r} is not in {name}.")
    return labels.index(label)


def _encode_tree(
    tree: Tree, features: Features, leaves: Iterator[schema.Record], index: int = 0
) -> list[Any]:
    """Return the nodes in preorder, from `index`. That keeps a deep tree readable."""
    if isinstance(tree, Leaf):
        return [next(leaves)]
    left = _encode_tree(tree.left, features, leaves, index + 1)
    children = index + 1, index + 1 + len(left)
    right = _encode_tree(tree.right, features, leaves, children[1])
    name = features.names[tree.feature]
    if tree.is_categorical:
        level = features.get_levels(tree.feature)[int(tree.threshold)]
        return [schema.LevelSplit(name, encode_value(level), *children), *left, *right]
    return [schema.ThresholdSplit(name, tree.threshold, *children), *left, *right]


def _decode_tree(
    nodes: list[Any], features: Features, decode_leaf: Callable[[Any], int]
) -> Tree:
    subtrees: dict[int, Tree] = {}
    names = features.names
    for index in reversed(_list_preorder(nodes)):
        node = nodes[index]
        if not isinstance(node, _SPLITS):
            subtrees[index] = Leaf(decode_leaf(node))
            continue
        feature = _find_label(names, node.feature, "the feature names")
        is_categorical = feature < len(features.levels)
        check_condition(
            is_categorical == isinstance(node, schema.LevelSplit),
            f"Node {index} has the wrong type of split for {node.feature!r}.",
        )
        threshold = (
            _find_label(features.get_levels(feature), node.level, "levels")
            if isinstance(node, schema.LevelSplit)
            else node.threshold
        )
        children = subtrees[node.left], subtrees[node.right]
        subtrees[index] = Split(feature, float(threshold), is_categorical, *children)
    return subtrees[0]


def _list_preorder(nodes: list[Any]) -> list[int]:
    """Return the indices of `nodes` in preorder, and check that they form a tree."""
    depths, pending = {}, [(0, 0)]
    while pending:
        index, depth = pending.pop()
        node = get_item(nodes, index, "Node")
        check_condition(index not in depths, f"Node {index} has several parents.")
        check_condition(
            depth <= MAX_TREE_DEPTH, f"Tree depth exceeds {MAX_TREE_DEPTH}."
        )
        depths[index] = depth
        if isinstance(node, _SPLITS):
            pending += [(node.right, depth + 1), (node.left, depth + 1)]
    check_condition(len(depths) == len(nodes), "A node is unreachable from node 0.")
    return list(depths)
