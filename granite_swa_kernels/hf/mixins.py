"""How this package changes an object that is already there: its class becomes a subclass, with a mixin in front.

The subclass keeps its parent's name and module, by which transformers picks a loss, converts checkpoints and finds the
outputs that a model can record.
"""

import functools
from typing import Any, ClassVar

_BY_NAME: dict[str, Any] = {}
_Parent: Any = object  # to a type checker, which cannot know the class that `super()` will reach


class Mixin(_Parent):
    """Its subclasses' methods call `super()`. A pickle holds their `name`, so that never changes."""

    _stock: ClassVar[Any]  # the class that had no mixin
    _mixins: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if name is not None:
            _BY_NAME[name] = cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        make, args, *state = super().__reduce_ex__(max(protocol, 2))
        if "_mixins" in vars(type(self)):  # pickle would look the class up by its name, and find the parent
            make, args = restore, (self._stock, *self._mixins)
        return make, args, *state


@functools.cache
def mixed(base: Any, mixin: Any) -> Any:
    if issubclass(base, mixin):
        return base
    name, own = next(name for name, x in _BY_NAME.items() if x is mixin), vars(base)
    same = {key: getattr(base, key) for key in ("__module__", "__qualname__", "__doc__")}
    recipe = {"_stock": own.get("_stock", base), "_mixins": (*own.get("_mixins", ()), name)}
    return type(base.__name__, (mixin, base), same | recipe)


def mix(instance: Any, mixin: Any) -> None:
    before: Any = type(instance)
    instance.__class__ = mixed(before, mixin)
    for name in vars(instance).keys() & {"forward", "_old_forward"}:  # accelerate binds the class's forward there
        if getattr(vars(instance)[name], "__func__", None) is before.forward:
            vars(instance)[name] = type(instance).forward.__get__(instance)


def restore(stock: Any, *mixins: str) -> Any:
    """Pickles call this to make an empty model, module or config of the class that this package gave it."""
    kind = functools.reduce(mixed, (_BY_NAME[name] for name in mixins), stock)
    return object.__new__(kind)
