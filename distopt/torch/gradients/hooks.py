"""Notices backward passes, through hooks on the parameters."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distopt.torch.compiling import skip_frames_of, untraced


class Listener(Protocol):
    def before_pass(self) -> None:
        """Autograd is about to use one of the parameters. It may not accumulate anything."""

    def on_first_gradient(self) -> None: ...

    def on_gradient(self, param: Tensor, is_final: bool) -> None:
        """Unless `is_final`, another hook is about to see it."""


class _Hook:
    """The one hook that all of a listener's parameters have, before or after accumulation."""

    def __init__(
        self, listener: weakref.ref[Listener], on_end: Callable[[list[Any]], None], is_after: bool
    ) -> None:
        self.listener, self.on_end, self.is_after = listener, on_end, is_after
        skip_frames_of(_Hook.__call__)

    def __call__(self, _: Tensor) -> None:
        if (listener := self.listener()) is not None:
            _notice(self, listener)


class _MutedHook(_Hook):
    """What a hook is for the rest of a pass. A builtin drops the argument, with no Python frame."""

    __call__ = staticmethod(collections.deque[Tensor](maxlen=0).append)  # type: ignore[assignment]


def _unmute(hooks: list[_Hook]) -> None:
    for hook in hooks:
        hook.__class__ = _Hook


class _Pass:
    """One outermost backward call. Only autograd holds it, so it is gone if that call fails."""

    def __init__(self, on_end: Callable[[list[Any]], None]) -> None:
        self.announced: dict[Listener, None] = {}
        self.touched: dict[Listener, None] = {}
        self._on_end = on_end
        self._deferral: RemovableHandle | None = None
        self.muted: list[_Hook] = []
        self.unmute = weakref.finalize(self, _unmute, self.muted)
        self._queue()

    @untraced
    def _queue(self, *_: Any) -> None:
        if self._deferral:
            self._deferral.remove()
        torch.autograd.Variable._execution_engine.queue_callback(self._end)

    @untraced
    def _end(self) -> None:
        global _current
        # Reentrant checkpointing runs an inner backward from within a node of the outer one.
        if (outer_node := torch._C._current_autograd_node()) is not None:
            self._deferral = outer_node.register_hook(self._queue)
            return
        _current = _no_pass
        self.unmute()
        self._on_end(list(self.touched))


def _no_pass() -> _Pass | None:
    return None


_current: Callable[[], _Pass | None] = _no_pass
_lock = threading.Lock()  # autograd has a thread for each device


class Hooks:
    """Tells a listener of passes over its parameters, without keeping it alive.

    `on_end` gets all listeners whose parameters received a gradient in a pass.
    """

    def __init__(self, listener: Listener, on_end: Callable[[list[Any]], None]) -> None:
        self._listener, self._on_end = weakref.ref(listener), on_end
        self._params: list[Tensor] = []
        self._handles: list[RemovableHandle] = []
        self._announces = self._reports = False
        weakref.finalize(self, remove_all, self._handles)

    def move_to(self, params: list[Tensor]) -> None:
        remove_all(self._handles)
        self._params = [param for param in params if _can_have_gradient(param)]
        self._register(_register_post_hook, self._make_hook(True))
        announced, reported = self._announces, self._reports
        self._announces = self._reports = False
        if announced:
            self.announce_passes()
        if reported:
            self.report_gradients()

    def announce_passes(self) -> None:
        """Calls `before_pass` from now on. It takes a second hook on every parameter."""
        if not self._announces:
            self._announces = True
            self._register(Tensor.register_hook, self._make_hook(False))

    def report_gradients(self) -> None:
        """Calls `on_gradient` from now on, which takes a further hook."""
        if self._reports:
            return
        self._reports, get_listener = True, self._listener

        def hook(param: Tensor) -> None:
            if (listener := get_listener()) is not None:
                last = next(reversed((param._post_accumulate_grad_hooks or {}).values()), None)
                listener.on_gradient(param, getattr(last, "__code__", None) is code)

        code = hook.__code__
        skip_frames_of(hook)
        self._register(_register_post_hook, unserializable_hook(hook))

    def _register(self, register: Callable[..., RemovableHandle], hook: Any) -> None:
        for param in self._params:
            # A frozen parameter refuses hooks, but keeps them for the day that it is thawed.
            was_trained = param.requires_grad
            self._handles.append(register(param.requires_grad_(), hook))
            param.requires_grad_(was_trained)

    def _make_hook(self, is_after: bool) -> Any:
        return unserializable_hook(_Hook(self._listener, self._on_end, is_after))


@untraced
def _notice(hook: _Hook, listener: Listener) -> None:
    """The listener may raise, and a traceback that held the pass would keep the hooks muted."""
    if not _enter_in_pass(hook, listener):
        return
    if hook.is_after:
        listener.on_first_gradient()
    else:
        listener.before_pass()


def _enter_in_pass(hook: _Hook, listener: Listener) -> bool:
    """Returns whether this is news to the listener."""
    global _current
    with _lock:
        if (current := _current()) is None:
            current = _Pass(hook.on_end)
            _current = weakref.ref(current)
        hook.__class__ = _MutedHook
        current.muted.append(hook)
        told = current.touched if hook.is_after else current.announced
        is_news = listener not in told and listener not in current.touched
        told[listener] = None
        return is_news


def _register_post_hook(param: Tensor, hook: Any) -> RemovableHandle:
    handle: RemovableHandle = param.register_post_accumulate_grad_hook(hook)
    # After swap_tensors, only this makes autograd look at the hooks again.
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    return handle


def _can_have_gradient(param: Tensor) -> bool:
    is_real = param.is_leaf and not torch.nn.parameter.is_lazy(param) and not param.is_inference()
    return is_real and (param.is_floating_point() or param.is_complex())


def remove_all(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
