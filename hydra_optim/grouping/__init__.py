"""From a model to a plan, and from a plan to parameter groups.

An option (`options`) hands its keys and its scalings to `planner`, which reads the model once. It matches the `rules`,
finds the `exemptions`, and applies the `scalings`. The result is a `plan`, which `display` shows and `groups` carries
out.

Layer decay gets its `levels` from `depth`: the user's list, or the model's structure as amended by `conventions` and
`new_weights`. `level_check` holds them against the data flow, with the help of `contradictions`.
"""
