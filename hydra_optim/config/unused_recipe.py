"""Warning of a recipe that changes nothing, because the app's own defaults list wins over each of its choices."""

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from hydra_optim.errors import warn


def warn_if_recipe_is_unused() -> None:
    """Warn if none of the recipe's choices is in effect. Only a running Hydra app knows, so elsewhere do nothing."""
    if not (HydraConfig.initialized() and GlobalHydra.instance().is_initialized()):
        return
    hydra = HydraConfig.get()
    chosen = hydra.runtime.choices
    recipe = chosen.get("recipe")
    if not recipe or recipe == "none":
        return

    # A choice that repeats the default would be in effect without the recipe too.
    defaults = _choices_in("hydra_optim")
    wanted = {
        group: option for group, option in _choices_in(f"recipe/{recipe}").items() if option != defaults.get(group)
    }
    if any(chosen.get(group) == option for group, option in wanted.items()):
        return
    on_command_line = {override.partition("=")[0].lstrip("+~") for override in hydra.overrides.task}
    if lost := [group for group in wanted if group not in on_command_line]:
        overrides = ", ".join(f"`override {group}: {chosen.get(group)}`" for group in lost)
        arguments = " ".join(f"{group}={wanted[group]}" for group in lost)
        warn(
            f"recipe={recipe} changes nothing, because your defaults list wins over it with {overrides}. Remove those "
            f"lines, or pass {arguments}."
        )


def _choices_in(config_path: str) -> dict[str, str]:
    """The option that a config's defaults list gives each config group."""
    for source in GlobalHydra.instance().config_loader().get_sources():
        if source.available() and source.is_config(config_path):
            config = source.load_config(config_path).config
            entries = config.get("defaults", []) if isinstance(config, DictConfig) else []
            return {
                str(key).split()[-1].lstrip("/"): option  # `override /optimizer` is the group `optimizer`
                for entry in entries
                if isinstance(entry, DictConfig)
                for key, option in entry.items_ex(resolve=False)
            }
    return {}
