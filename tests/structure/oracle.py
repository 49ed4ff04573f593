"""An oracle for levels that shares nothing with the product's tracing: it reads the autograd graph."""

import re
import shlex

import torch
from torch.utils._pytree import tree_leaves


def feeders(model, outputs):
    """For each parameter that the outputs depend on, the parameters that feed every one of its uses."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    ends = [value.grad_fn for value in tree_leaves(outputs) if isinstance(value, torch.Tensor) and value.grad_fn]
    carried, upstream, found = {}, {}, {}  # a node carries a parameter if it only reshapes or casts it
    for node in _inputs_first(ends):
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        if hasattr(node, "variable"):
            carried[node], upstream[node] = {names[node.variable]} if node.variable in names else set(), set()
            continue
        used = set().union(*(carried[earlier] for earlier in inputs))
        before = set().union(*(upstream[earlier] for earlier in inputs))
        is_offset = node.name() == "AddBackward0" and not before  # such as Gemma's `1 + weight`
        if len(node.next_functions) == 1 or is_offset:
            carried[node], upstream[node] = used, before
            continue
        carried[node], upstream[node] = set(), before | used
        for name in used:
            found[name] = found.get(name, before) & before
    return found


def _inputs_first(ends):
    order, seen, stack = [], set(), [(node, False) for node in ends]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            stack += [(node, True), *((earlier, False) for earlier, _ in node.next_functions)]
    return order


def faults(plan, fed_by):
    """The pairs in which a parameter feeds one of its trunk that is more than a level lower."""
    described = plan.to_dict()["tensors"]
    depth = {name: found["top_level"] - found["level"] for name, found in described.items()}
    trunk = {name: found["trunk"] for name, found in described.items()}
    return [
        (feeder, name)
        for name, before in fed_by.items()
        for feeder in before
        if depth[feeder] + 1 < depth[name] and trunk[feeder] == trunk[name]
    ]


def line_to_paste(message):
    """The overrides in a message's indented line, as a shell would pass them on."""
    return shlex.split(re.search(r"^  (.*)$", str(message), re.MULTILINE)[1])
