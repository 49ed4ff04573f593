"""Earlier formats of what a build left on a model that was then pickled."""

from typing import Any


class OldFirstPassHooks:
    """The hooks that waited for a model's first pass in 39c92b5. Unpickled, they only remove themselves."""

    _module: Any
    _handles: list[Any]

    def before(self, module: Any, args: Any, kwargs: Any) -> None:
        import torch

        if not torch.compiler.is_compiling():
            self._remove()

    def after(self, module: Any, args: Any, output: Any) -> None:
        pass

    def before_scripting(self) -> Any:
        self._remove()
        return getattr(self._module, "__prepare_scriptable__", lambda: self._module)()

    def _remove(self) -> None:
        # A later build may have put its own function here.
        if vars(self._module).get("__prepare_scriptable__") == self.before_scripting:
            del vars(self._module)["__prepare_scriptable__"]
        for handle in self._handles:
            handle.remove()


OLD_CLASSES: dict[str, Any] = {"hydra_optim.structure.first_pass._Hooks": OldFirstPassHooks}  # see `old_classes`
