"""`FusedAdamSWA`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Adam, AdamW, Optimizer

from distopt.torch.compiling import untraced
from distopt.torch.fused import checkpoint, devices, weight_lists
from distopt.torch.fused.rows import Row
from distopt.torch.fused.settings import (
    AdamMathType,
    Settings,
    check_decay_rate,
    check_scalar,
    settings_of,
)
from distopt.torch.fused.weight_lists import Weights
from distopt.torch.host_arrays import unmarked
from distopt.torch.optimizer_tensors import note_writes

Tensors = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


class FusedAdamSWA(Optimizer):
    """Adam on master weights, which also writes the model's copy and an average, in one pass.

    >>> masters = [p.detach().float() for p in model.parameters()]
    >>> averages = [master.clone() for master in masters]
    >>> optimizer = FusedAdamSWA(masters, model.parameters(), averages, swa_decay_rate=0.999)

    Args:
        params: The master weights, or groups of them. The moments have their dtype.
        compute_params: The tensors that the model runs on, in the same order. They carry the
            gradients, and a step overwrites them with the master weights. With None, `params`
            carry the gradients themselves.
        swa_params: The averages, in the same order, or None.
        swa_decay_rate: The share of the average that a step keeps. The first step keeps none.
        lr, betas, eps, weight_decay: As in `torch.optim.Adam`.
        bias_correction: Whether the moments are divided by 1 - beta**step.
        adam_math_mode: `ApexAdamW` decouples weight decay; the other modes add it to the gradient.
        set_grad_none: The default of `zero_grad(set_to_none=)`.
        amsgrad, capturable, master_weights: Accepted for Apex's sake, and refused if true.
        model, swa_model: The module that runs and the averaged one. A step copies the buffers of
            the first to the second, which refuses to run while its averages are sharded.
    """

    _gradient_factor = 1.0  # set by DistributedOptimizer during a step

    def __init__(
        self,
        params: Tensors,
        compute_params: Tensors | None,
        swa_params: Tensors | None,
        swa_decay_rate: float,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_math_mode: AdamMathType = AdamMathType.PyTorchAdam,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        model: Module | None = None,
        swa_model: Module | None = None,
    ) -> None:
        if capturable:
            raise ValueError("FusedAdamSWA has no capturable=True; step outside the CUDA graph.")
        if master_weights:
            raise ValueError("Leave master_weights out: params already are the master weights.")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "adam_math_mode": adam_math_mode,
            "weight_decay": weight_decay,
            "swa_decay_rate": swa_decay_rate,
            "n_averaged": 0,
        }
        settings_of(defaults | {"amsgrad": amsgrad})
        self.set_grad_none = set_grad_none
        self._weights: dict[Tensor, Weights] = {}
        self._models = model, swa_model
        self._buffers()
        super().__init__(_complete_groups(params, compute_params, swa_params), defaults)

    @classmethod
    def from_optim(
        cls,
        adam_optimizer: Adam | AdamW,
        fp32_params: Tensors,
        bf16_params: Tensors | None,
        swa_params: Tensors | None,
        swa_decay_rate: float,
        *,
        model: Module | None = None,
        swa_model: Module | None = None,
    ) -> FusedAdamSWA:
        """Carries on from torch's Adam or AdamW, with its groups, moments and step counts.

        The lists may be in any order if one of the first two holds that optimizer's own parameters.
        Otherwise they follow its order. It is left as it was, and the result is not distributed.
        """
        if not isinstance(adam_optimizer, Adam | AdamW):
            raise TypeError(
                "adam_optimizer must be torch.optim.Adam or AdamW, not "
                f"{type(adam_optimizer).__name__}."
            )
        masters = weight_lists.flatten("fp32_params", fp32_params)
        given = weight_lists.pair_up(masters, bf16_params, swa_params)
        weight_lists.check_weights(given)
        old_groups, old = adam_optimizer.param_groups, adam_optimizer.defaults
        matched = iter(weight_lists.match(weight_lists.flatten("params", old_groups), given))
        decoupled = isinstance(adam_optimizer, AdamW) or old.get("decoupled_weight_decay")
        optimizer = cls(
            [_lists_of(len(group["params"]), matched) for group in old_groups],
            None,
            None,
            swa_decay_rate,
            adam_math_mode=AdamMathType.ApexAdamW if decoupled else AdamMathType.PyTorchAdam,
            model=model,
            swa_model=swa_model,
            **{name: old[name] for name in ("lr", "betas", "eps", "weight_decay")},
        )
        optimizer.load_state_dict(unmarked(adam_optimizer.state_dict()))
        return optimizer

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grad_clip_scale: float | Tensor | None = None,
    ) -> Any:
        """Updates with each gradient times `grad_clip_scale`, and leaves the gradients as they are.

        A parameter with no gradient stays, as do its moments and step count; its average moves on.
        If an argument or a tensor is refused, nothing has changed.
        """
        scale = 1.0 if grad_clip_scale is None else check_scalar("grad_clip_scale", grad_clip_scale)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._adam_swa_step(scale if self._gradient_factor == 1 else scale * self._gradient_factor)
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clears the gradients of `compute_params`, and any that `params` have."""
        drop = self.set_grad_none if set_to_none is None else set_to_none
        for master, compute, _ in self._all_weights():
            for tensor in (master, compute) if master is not compute else (master,):
                if drop:
                    tensor.grad = None
                elif (gradient := tensor.grad) is not None:
                    if gradient.requires_grad:
                        gradient = tensor.grad = gradient.detach()
                    gradient.zero_()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The group lists its other weights too, under `compute_params` and `swa_params`."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError("param_group must be a dict with the key 'params'.")
        group, present = dict(param_group), self._all_weights()
        for name, in_use in (
            ("compute_params", any(each.compute is not each.master for each in present)),
            ("swa_params", any(each.average is not None for each in present)),
        ):
            if in_use and name not in group:
                raise ValueError(
                    f"The other groups have {name}, so this one needs the key {name!r} too. Give "
                    "it None to go without."
                )
        group["params"] = weight_lists.members("params", group["params"])
        computes, averages = (
            None if (given := group.pop(name, None)) is None else weight_lists.members(name, given)
            for name in weight_lists.LIST_NAMES[1:]
        )
        added = weight_lists.pair_up(weight_lists.flatten("params", [group]), computes, averages)
        weight_lists.check_weights(present + added)
        settings_of(self.defaults | group)
        super().add_param_group(group)
        self._weights.update((weights.master, weights) for weights in added)

    @property
    def swa_decay_rate(self) -> float:
        """The first group's. Setting it sets every group's."""
        return check_decay_rate(self.param_groups[0]["swa_decay_rate"])

    @swa_decay_rate.setter
    def swa_decay_rate(self, rate: float) -> None:
        for group in (self.defaults, *self.param_groups):
            group["swa_decay_rate"] = check_decay_rate(rate)

    def _compute_params(self) -> list[Tensor]:
        """The tensor that carries the gradient, for each parameter of `param_groups` in turn."""
        return [weights.compute for weights in self._all_weights()]

    def _extra_weights(self) -> list[Tensor]:
        """The tensors that a step writes besides the parameters: compute copies and averages."""
        pairs = ((weights.separate_copy(), weights.average) for weights in self._all_weights())
        return [tensor for pair in pairs for tensor in pair if tensor is not None]

    def state_dict(self) -> dict[str, Any]:
        """Adam's state, and all three lists of weights. As in torch, the tensors are not copies."""

        def complete(_: Optimizer, saved: dict[str, Any]) -> None:
            checkpoint.add_weights(saved, self._all_weights(), self._swa_buffers())

        # As a hook, so that the script's own hooks see the whole.
        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state and overwrites the weights; or raises, with nothing changed.

        The state of torch's Adam or AdamW leaves the weights alone, and starts a new average.
        """
        all_weights, swa_buffers = self._all_weights(), self._swa_buffers()
        prepared: dict[str, Any] = {}

        def prepare(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            prepared.update(checkpoint.prepare(saved, self.param_groups, all_weights))
            checkpoint.check_buffers(prepared, swa_buffers)
            return prepared

        def finish(_: Optimizer) -> None:
            checkpoint.restore_weights(prepared, all_weights, swa_buffers)

        # As hooks, so that they run after the script's pre-hooks and before its post-hooks.
        with (
            self.register_load_state_dict_pre_hook(prepare),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {
            "version": checkpoint.VERSION,
            "weights": list(map(tuple, self._all_weights())),
            "set_grad_none": self.set_grad_none,
            "models": self._models,
        }
        return super().__getstate__() | {checkpoint.KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # torch's load_state_dict comes here too, with only the state and the groups.
        if own := state.pop(checkpoint.KEY, None):
            checkpoint.check_version(own["version"])
            self._weights = {each[0]: Weights(*each) for each in own["weights"]}
            self.set_grad_none = own["set_grad_none"]
            self._models = own.get("models", (None, None))
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and later groups would get it

    def _all_weights(self) -> list[Weights]:
        return [weights for group in self.param_groups for weights in self._weights_of(group)]

    def _buffers(self) -> tuple[list[Tensor], list[Tensor]]:
        return weight_lists.pair_buffers(*self._models)

    @property
    def _swa_model(self) -> Module | None:
        return self._models[1]

    def _swa_buffers(self) -> list[Tensor]:
        return weight_lists.saved_buffers(self._swa_model)

    def _weights_of(self, group: dict[str, Any]) -> list[Weights]:
        try:
            return [self._weights[master] for master in group["params"]]
        except KeyError:
            raise ValueError(
                "A tensor was put into param_groups directly, so it has no compute copy or "
                "average. Use add_param_group."
            ) from None

    @untraced
    @torch.no_grad()
    def _adam_swa_step(self, scale: float | Tensor) -> None:
        buffers = self._buffers()  # refuses them before anything has changed
        rows: list[Row] = []
        stepped: list[tuple[Tensor, dict[str, Any]]] = []
        changed: list[Tensor] = []
        for group in self.param_groups:
            settings = settings_of(group)
            by_step: dict[int, Settings] = {}
            for weights in self._weights_of(group):
                master, compute, average = weights
                if average is not None:
                    changed.append(average)
                if (gradient := compute.grad) is None:
                    self._check_no_stray_gradient(weights)
                    if average is not None:
                        rows.append(Row(settings, master, None, None, None, None, average))
                    continue
                state = self.state.get(master) or _first_state(weights)
                step = state["step"] + 1
                if step not in by_step:
                    by_step[step] = settings._replace(step=step)
                if gradient.is_neg():
                    gradient = gradient.resolve_neg()
                moments, copy = (state["exp_avg"], state["exp_avg_sq"]), weights.separate_copy()
                rows.append(Row(by_step[step], master, gradient, *moments, copy, average))
                stepped.append((master, state))
                changed += master, compute

        devices.update(rows, scale, self._check_tensors)
        for master, state in stepped:
            state["step"] += 1
            if state["step"] == 1:
                self.state[master] = state
        note_writes(changed)
        self._end_step(*buffers)

    @torch.no_grad()
    def _end_step(self, sources: list[Tensor], copies: list[Tensor]) -> None:
        for group in self.param_groups:
            group["n_averaged"] += 1
        if sources:
            torch._foreach_copy_(copies, sources)

    def _check_sharded_step(self) -> None:
        """For a step that the core makes without this class."""
        self._buffers()
        for weights in self._all_weights():
            if weights.compute.grad is None:
                self._check_no_stray_gradient(weights)
            elif not self.state:
                _warn_if_copy_differs(weights)

    def _check_no_stray_gradient(self, weights: Weights) -> None:
        if weights.master.grad is not None:
            index = [each is weights for each in self._all_weights()].index(True)
            raise ValueError(
                f"params[{index}] has a gradient, but compute_params[{index}] has none. Run the "
                "model on compute_params, or pass compute_params=None."
            )

    def _check_tensors(self) -> None:
        """The script may have moved, resized or converted a tensor since it was checked."""
        for index, weights in enumerate(self._all_weights()):
            weight_lists.check_step(index, weights, self.state.get(weights.master, {}))


def _first_state(weights: Weights) -> dict[str, Any]:
    _warn_if_copy_differs(weights)
    return {"step": 0} | {name: torch.zeros_like(weights.master) for name in weight_lists.MOMENTS}


def _warn_if_copy_differs(weights: Weights) -> None:
    master, copy = weights.master, weights.separate_copy()
    # On other devices, the comparison would make the host wait.
    if copy is not None and master.is_cpu and copy.is_cpu and not _rounds_to(master, copy):
        warnings.warn(
            "compute_params differ from params, and this step overwrites them. Make the master "
            "weights after you load the model's, and list both in the same order.",
            stacklevel=1,
        )


def _rounds_to(master: Tensor, copy: Tensor) -> bool:
    """Either may have been made from the other."""
    return torch.equal(master.to(copy.dtype), copy) or torch.equal(master, copy.to(master.dtype))


def _complete_groups(params: Any, compute_params: Any, swa_params: Any) -> list[dict[str, Any]]:
    """Groups as `add_param_group` takes them, from the constructor's three lists."""
    entries = weight_lists.ordered("params", params)
    if not entries:
        raise ValueError("params is empty. A generator such as model.parameters() runs only once.")
    groups = entries if isinstance(entries[0], dict) else [{"params": entries}]
    if not all(isinstance(group, dict) and "params" in group for group in groups):
        raise TypeError("params must be tensors, or dicts with the key 'params'.")
    groups = [
        group | {"params": weight_lists.members("params", group["params"])} for group in groups
    ]
    if compute_params is None and swa_params is None:
        return groups
    if any(name in group for group in groups for name in weight_lists.LIST_NAMES[1:]):
        raise ValueError(
            "Give compute_params and swa_params either inside the groups or as arguments."
        )
    weights = iter(
        weight_lists.pair_up(weight_lists.flatten("params", groups), compute_params, swa_params)
    )
    return [_lists_of(len(group["params"]), weights) | group for group in groups]


def _lists_of(count: int, weights: Iterator[Weights]) -> dict[str, Any]:
    """The next `count` parameters, as a group's three lists."""
    taken = list(itertools.islice(weights, count))
    return {name: [each[i] for each in taken] for i, name in enumerate(weight_lists.LIST_NAMES)}
