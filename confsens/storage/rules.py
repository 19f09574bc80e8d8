"""Conversion of a step's rule to and from the schema."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confsens.data.features import Features
from confsens.learning.policy import StepRule
from confsens.learning.rules import DEFER, LinearRule, TableRule, TreeRule
from confsens.learning.tree import Leaf, Split, Tree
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


def encode_step(step: StepRule) -> schema.Step:
    def encode_action(code: int) -> schema.Value:
        return None if code == DEFER else encode_value(step.action_labels[code])

    rule, features = step.rule, step.features
    record: schema.TreeRule | schema.LinearRule | schema.TableRule
    if isinstance(rule, TreeRule):
        sizes = iter(step.leaf_sizes)
        record = schema.TreeRule(
            _encode_tree(
                rule.tree,
                features,
                lambda code: schema.ActionLeaf(encode_action(code), int(next(sizes))),
            )
        )
    elif isinstance(rule, TableRule):
        record = schema.TableRule(list(map(encode_action, rule.actions.tolist())))
    else:
        rows = zip(rule.options, rule.coefficients.tolist(), strict=True)
        record = schema.LinearRule(
            "highest" if rule.sign > 0 else "lowest",
            [schema.Option(encode_action(code), row[0], row[1:]) for code, row in rows],
            [
                schema.Guard(
                    encode_action(code),
                    _encode_tree(tree, features, lambda x: schema.GuardLeaf(bool(x))),
                )
                for code, tree in rule.guards.items()
            ],
            step.term_means.tolist(),
            step.term_stds.tolist(),
        )
    return schema.Step(
        encode_value(step.action),
        record,
        encode_features(features),
        [
            schema.ActionCount(encode_action(code), int(count))
            for code, count in step.option_counts.items()
        ],
    )


def decode_step(
    record: schema.Step, actions: tuple[Any, ...], functions: Functions
) -> StepRule:
    def decode_action(action: schema.Value) -> int:
        return DEFER if action is None else _find_label(actions, action, "actions")

    features = decode_features(record.features, functions)
    counts = {decode_action(x.action): x.row_count for x in record.action_counts}
    column = decode_value(record.action_column)
    hash(column)  # raises TypeError on a list
    step = StepRule(TreeRule(Leaf(DEFER)), features, column, actions, counts)
    rule = record.rule
    if isinstance(rule, schema.TreeRule):
        sizes = []

        def decode_leaf(leaf: schema.ActionLeaf) -> int:
            sizes.append(leaf.row_count)
            return decode_action(leaf.action)

        tree = _decode_tree(rule.nodes, features, decode_leaf)
        return replace(step, rule=TreeRule(tree), leaf_sizes=tuple(sizes))
    if isinstance(rule, schema.TableRule):
        counts_by_feature = [len(levels) for levels in features.levels.values()]
        check_condition(
            counts_by_feature == [len(rule.actions)] and len(features.names) == 1,
            "A table needs one categorical feature, and an action for each level.",
        )
        codes = np.array(list(map(decode_action, rule.actions)))
        return replace(step, rule=TableRule(codes))
    options = tuple(decode_action(option.action) for option in rule.options)
    guarded_options = [decode_action(guard.action) for guard in rule.guards]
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


def _find_label(labels: Sequence[Any], record: schema.Value, name: str) -> int:
    label = decode_value(record)
    check_condition(label in labels, f"{label!r} is not in {name}.")
    return labels.index(label)


def _encode_tree(
    tree: Tree, features: Features, encode_leaf: Callable[[int], Any]
) -> list[Any]:
    """Return the nodes in preorder. A flat list keeps a deep tree readable."""
    nodes: list[Any] = []
    names = features.names

    def append_subtree(node: Tree) -> int:
        index = len(nodes)
        nodes.append(None)
        if isinstance(node, Leaf):
            nodes[index] = encode_leaf(node.action)
            return index
        name = names[node.feature]
        children = append_subtree(node.left), append_subtree(node.right)
        if node.is_categorical:
            level = features.get_levels(node.feature)[int(node.threshold)]
            nodes[index] = schema.LevelSplit(name, encode_value(level), *children)
        else:
            nodes[index] = schema.ThresholdSplit(name, float(node.threshold), *children)
        return index

    append_subtree(tree)
    return nodes


def _decode_tree(
    nodes: list[Any], features: Features, decode_leaf: Callable[[Any], int]
) -> Tree:
    visited: set[int] = set()
    names = features.names

    def build_subtree(index: int, depth: int) -> Tree:
        node = get_item(nodes, index, "Node")
        check_condition(index not in visited, f"Node {index} has several parents.")
        check_condition(
            depth <= MAX_TREE_DEPTH, f"Tree depth exceeds {MAX_TREE_DEPTH}."
        )
        visited.add(index)
        if not isinstance(node, schema.LevelSplit | schema.ThresholdSplit):
            return Leaf(decode_leaf(node))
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
        left = build_subtree(node.left, depth + 1)
        right = build_subtree(node.right, depth + 1)
        return Split(feature, float(threshold), is_categorical, left, right)

    tree = build_subtree(0, 0)
    check_condition(len(visited) == len(nodes), "A node is unreachable from node 0.")
    return tree
