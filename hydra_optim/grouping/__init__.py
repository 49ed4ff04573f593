"""From a model to a plan: each parameter's level, then the exemptions and the rules. Start at `planning`."""
