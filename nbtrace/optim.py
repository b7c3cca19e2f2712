"""Optimisers with PyTorch's update rules. A step works eagerly, and inside a traced function."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nbtrace.frontend.tracers.context import Attribute, Stateful
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.tensor import Tensor, presence_of
from nbtrace.frontend.tracers.values import tensor
from nbtrace.frontend.transforms.manager import no_grad

__all__ = ["SGD", "AdamW"]


class _Optimiser(Stateful, ABC):
    """`lr` may be set at any time. To a compiled step, it and all state are run-time data."""

    lr, weight_decay = Attribute(varies=True), Attribute()
    _params, _buffers, _steps = Attribute(), Attribute(), Attribute(varies=True)
    _SETTINGS: tuple[str, ...]
    _BUFFERS: tuple[str, ...]

    def __init__(self, params: Iterable[Tensor], **settings: Any) -> None:
        super().__init__()
        listed = [params] if isinstance(params, Tensor) else list(params)
        if not listed or not all(isinstance(p, Tensor) and p.type.is_inexact for p in listed):
            raise TypeError(
                "an optimiser needs floating Tensors, such as nt.parameters(model) gives"
            )
        self._configure(settings)
        self._params = list(dict.fromkeys(listed))
        self._steps = [0] * len(self._params)
        self._buffers = [[np.zeros_like(p) for _ in self._BUFFERS] for p in self._params]

    def _configure(self, settings: Mapping[str, Any]) -> None:
        for name in self._SETTINGS:
            limit = 1 if name == "betas" else np.inf
            if not all(0 <= number < limit for number in np.ravel(settings[name])):
                raise ValueError(
                    f"{name} must be at least 0 and below {limit}, not {settings[name]}"
                )
        for name in self._SETTINGS:
            value = settings[name]
            setattr(self, name, tuple(map(float, value)) if name == "betas" else float(value))

    @abstractmethod
    def _updated(self, param: Tensor, step: int, *buffers: Tensor) -> Tensor: ...

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        with no_grad():
            for number, param in enumerate(self._params):
                if param.grad is not None:
                    self._steps[number] += self._update(
                        param, self._steps[number], self._buffers[number]
                    )

    def _update(self, param: Tensor, steps: int, buffers: list[Tensor]) -> int:
        """Returns the steps taken: none in a compiled call that proves to have no gradient."""
        presence, state = presence_of(param.grad), [param, *buffers]
        before = [x.copy() for x in state] if presence is not None else []
        param[...] = self._updated(param, steps + 1, *buffers)
        if presence is None:
            return 1
        for own, old in zip(state, before, strict=True):
            own[...] = np.where(Number(presence), own, old)
        return Number(presence)  # type: ignore[return-value]

    def zero_grad(self) -> None:
        """Set each parameter's `.grad` to None."""
        for param in self._params:
            param.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, in plain numbers and ndarrays."""
        state = [
            {"step": step, **{name: b.numpy() for name, b in zip(self._BUFFERS, own, strict=True)}}
            for step, own in zip(self._steps, self._buffers, strict=True)
        ]
        return {**{name: getattr(self, name) for name in self._SETTINGS}, "state": state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave. If it does not fit, nothing changes."""
        states = state_dict["state"]
        found = [{k: np.shape(v) for k, v in state.items() if k != "step"} for state in states]
        if found != [dict.fromkeys(self._BUFFERS, param.shape) for param in self._params]:
            raise ValueError("this state belongs to another kind of optimiser, or other parameters")
        steps = [int(state["step"]) for state in states]
        self._configure(state_dict)
        self._steps = steps
        self._buffers = [
            [tensor(state[name], param.dtype, param.device) for name in self._BUFFERS]
            for state, param in zip(states, self._params, strict=True)
        ]


class SGD(_Optimiser):
    """Gradient descent, with momentum and weight decay if they are not 0."""

    momentum = Attribute()
    _SETTINGS, _BUFFERS = ("lr", "momentum", "weight_decay"), ("momentum_buffer",)

    def __init__(
        self, params: Iterable[Tensor], lr: float, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _updated(self, param: Tensor, step: int, *buffers: Tensor) -> Tensor:
        direction = param.grad + self.weight_decay * param if self.weight_decay else param.grad
        if self.momentum:
            buffers[0][...] = direction = self.momentum * buffers[0] + direction
        return param - self.lr * direction


class AdamW(_Optimiser):
    """Adam, with weight decay that is applied to the parameter and not to its gradient."""

    betas, eps = Attribute(), Attribute()
    _SETTINGS, _BUFFERS = ("lr", "betas", "eps", "weight_decay"), ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _updated(self, param: Tensor, step: int, *buffers: Tensor) -> Tensor:
        if param.type.is_complex:  # as in PyTorch, each part is a parameter of its own
            arrays, new = (param, param.grad, *buffers), param.copy()
            new.real = self._moved(step, *(x.real for x in arrays))
            new.imag = self._moved(step, *(x.imag for x in arrays))
            return new
        return self._moved(step, param, param.grad, *buffers)

    def _moved(self, step: int, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> Any:
        first, second = self.betas
        mean[...] = first * mean + (1 - first) * grad
        square[...] = second * square + (1 - second) * grad * grad
        spread = np.sqrt(square) / (1 - second**step) ** 0.5 + self.eps
        decayed = param * (1 - self.lr * self.weight_decay)
        return decayed - self.lr / (1 - first**step) * mean / spread
