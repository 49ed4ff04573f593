"""From a model to a plan: named tensors, then depth, then exemptions and rules."""
