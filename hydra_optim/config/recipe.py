"""Refusing a recipe whose choices the app's own defaults list would silently win over."""

from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from hydra_optim.errors import ConfigError


def check_recipe_is_in_effect() -> None:
    """Only a running Hydra app knows what was chosen, so elsewhere this does nothing.

    The command line wins over a recipe. So does the defaults list, over a recipe that it has chosen itself.
    """
    if not (HydraConfig.initialized() and GlobalHydra.instance().is_initialized()):
        return
    hydra = HydraConfig.get()
    chosen = hydra.runtime.choices
    recipe = chosen.get("recipe")
    if not recipe or recipe == "none":
        return

    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    typed = {override.partition("=")[0].lstrip("+~") for override in overrides}
    wanted = _choices_in(f"recipe/{recipe}")
    lost = [group for group, option in wanted.items() if chosen.get(group) != option and group not in typed]
    if lost and "recipe" in typed:
        lines = ", ".join(f"`override {group}: {chosen.get(group)}`" for group in lost)
        recipes = " ".join(f"{group}={wanted[group]}" for group in lost)
        yours = " ".join(f"{group}={chosen.get(group)}" for group in lost)
        raise ConfigError(
            f"Your defaults list wins over recipe={recipe} with {lines}. Remove that, or say which you mean: pass "
            f"{recipes} for the recipe's choice, or {yours} for yours."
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
                if isinstance(option, str) and "${" not in option
            }
    return {}
