from hydra_optim.migration.recipe import target_of


def config_of(recipe):
    """A recipe as `build` takes it. This skips composing, which is slow, and which `test_command.py` covers."""
    return {group: {"_target_": target_of(group, each.option), **each.keys} for group, each in recipe.choices().items()}
