"""Lightning calls the callbacks first, then the module, and the strategy last."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call

from distopt.base.attributes import replaced


def before_callbacks(
    trainer: Trainer, action: Callable[[str], None]
) -> contextlib.AbstractContextManager[None]:
    """Inside, `action` gets the name of each hook before the callbacks do."""
    call_hooks = call._call_callback_hooks

    def act_and_call_hooks(caller: Trainer, hook: str, *args: Any, **kwargs: Any) -> None:
        if caller is trainer:
            action(hook)
        call_hooks(caller, hook, *args, **kwargs)

    return replaced(call, "_call_callback_hooks", act_and_call_hooks)
