"""From a model to a plan, and from a plan to parameter groups.

An option (`options`) hands its keys and its scalings to `planner`, which reads the model once. It matches the `rules`,
finds the `exemptions`, and applies the `scalings`; layer decay's gets its levels from `depth`, and `level_check` holds
them against the data flow. The result is a `plan`, which `display` shows and `groups` carries out.
"""
