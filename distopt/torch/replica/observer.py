"""Finds the model of an optimizer that was not given one, from its first forward passes.

It never communicates, since a rank may run a model alone.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distopt.torch.compiling import untraced
from distopt.torch.gradients.hooks import remove_all
from distopt.torch.gradients.parameters import all_parameters
from distopt.torch.replica.modules import Root, uncompiled

_MOST_UPDATES = 64  # for which it waits for a parameter that it has not seen in any module


class Observer:
    def __init__(self, before_first_run: Callable[[nn.Module], None]) -> None:
        self._before_first_run = before_first_run
        self._untrained: set[int] = set()  # the roots that ran without gradients
        self._roots: list[weakref.ref[nn.Module]] = []
        self._has_news, self._updates = False, 0
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._passes: defaultdict[int, set[int]] = defaultdict(set)  # the modules that each reached
        self._hooked: list[tuple[Tensor, RemovableHandle]] = []
        self._remove_hooks = weakref.finalize(self, _unhook, self._hooked)
        _observers.add(self)
        _install_hook()

    @property
    def has_stopped(self) -> bool:
        return self not in _observers

    def new_roots(self, params: Sequence[Tensor]) -> list[Root] | None:
        """All roots, if some are new. Call it at each update; it stops once it has them all."""
        self._updates += 1
        roots, is_complete = None, False
        if self._has_news:
            roots = list(self._find({id(param): i for i, param in enumerate(params)}))
            seen = {id(p) for each in self._known.values() for p in each._parameters.values()}
            is_complete = all(id(param) in seen for param in params if param.requires_grad)
        self._has_news = False
        if is_complete or self._updates >= _MOST_UPDATES:
            self._remove_hooks()
            _observers.discard(self)
        # Never left to the garbage collector, which may run while the compiler relies on the hook.
        if not _observers:
            remove_all(_global_hook)
        return roots

    def _find(self, positions: Mapping[int, int]) -> Iterator[Root]:
        """The modules on which the gradients of the parameters with these `id`s can depend.

        One that is trained by other backward passes, such as a rank's own probe, is no such. One
        that another wrapped optimizer trains is that one's to check.
        """
        wrapped = {id(tensor) for each in all_parameters() for tensor in each.held}
        modules = [module for each in self._roots if (module := each()) is not None]
        inner = {id(each) for module in modules for each in module.modules() if each is not module}
        firsts = {
            id(module): next(
                (positions[id(p)] for p in module.parameters() if id(p) in positions), None
            )
            for module in modules
        }
        trained = {key for key, first in firsts.items() if first is not None}
        reached = trained.union(*(each for each in self._passes.values() if each & trained))
        by_kind = defaultdict(list)
        for module in modules:
            params = list(module.parameters())
            is_trained = id(module) not in self._untrained and any(p.requires_grad for p in params)
            takes_part = params and (id(module) in reached or not is_trained)
            is_free = takes_part and wrapped.isdisjoint(map(id, params))
            if id(module) not in inner and (id(module) in trained or is_free):
                by_kind[type(module).__name__, firsts[id(module)], len(params)].append(module)
        # Ranks that have run different numbers of one kind cannot pair them, and share no key.
        for kind, alike in by_kind.items():
            for position, module in enumerate(alike):
                yield Root((kind, position, len(alike)), f" of a {kind[0]}", weakref.ref(module))

    @untraced
    def note(self, module: nn.Module) -> None:
        if id(module := uncompiled(module)) in self._known:
            return
        self._roots.append(weakref.ref(module))
        self._known[id(module)], self._has_news = module, True
        if not torch.is_grad_enabled():
            self._untrained.add(id(module))
        if torch._C._are_functorch_transforms_active():  # its tensors are stand-ins
            return
        for each in module.modules():
            if id(each) not in self._known or each is module:
                self._known[id(each)] = each
                self._before_first_run(each)
        hook = _note_pass(self._passes, id(module))
        for param in module.parameters():
            if param.requires_grad and param.is_leaf and not nn.parameter.is_lazy(param):
                self._hooked.append((param, param.register_hook(hook)))


_observers: weakref.WeakSet[Observer] = weakref.WeakSet()
_global_hook: list[RemovableHandle] = []


def _install_hook() -> None:
    if _global_hook:
        return
    # The compiler then calls it as it traces, and keeps it out of the graph.
    note = torch.compiler.assume_constant_result(_note)

    def hook(module: nn.Module, _: Any) -> None:
        note(module)
        if not torch.compiler.is_compiling() and not _observers:
            remove_all(_global_hook)

    # PyTorch says that a global hook then runs twice, which does this one no harm.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
    _global_hook.append(register_module_forward_pre_hook(hook))


def _note(module: nn.Module) -> None:
    for observer in list(_observers):
        observer.note(module)


def _unhook(hooked: list[tuple[Tensor, RemovableHandle]]) -> None:
    while hooked:
        param, handle = hooked.pop()
        handle.remove()
        # Or autograd would still call into Python for this parameter in every pass.
        if not param._backward_hooks:
            param._backward_hooks = None


def _note_pass(passes: defaultdict[int, set[int]], module_id: int) -> Any:
    @untraced
    def hook(_: Tensor) -> None:
        passes[torch._C._current_graph_task_id()].add(module_id)

    return unserializable_hook(hook)
