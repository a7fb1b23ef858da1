"""A method replaced on one model, whose class stays as it is."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar


class Override:
    """It puts itself on the model, which it holds weakly, so `del model` still frees that at once."""

    name: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        vars(model)[self.name] = self
        if _Reduce.name not in vars(model):
            _Reduce(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    @property
    def model(self) -> Any:
        model = self._model()
        if model is None:
            raise ReferenceError(f"the model has been freed: assign it to a variable before {self.name}")
        return model


class _Reduce(Override):
    """Gives each copy of the model overrides of its own. `copy.copy` would leave it those of the original."""

    name = "__reduce_ex__"

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        model = self.model
        make, args, state, *rest = getattr(type(model), self.name)(model, protocol)
        kinds = [type(x) for x in vars(model).values() if isinstance(x, Override)]
        return _blank, (make, args, kinds), {key: x for key, x in state.items() if not isinstance(x, Override)}, *rest


def _blank(make: Callable[..., Any], args: tuple[Any, ...], kinds: list[type[Override]]) -> Any:
    model = make(*args)
    for kind in kinds:
        kind(model)
    return model
