"""Where Horovod's Keras callbacks differ from distopt's."""

from collections.abc import Callable, Iterable
from typing import Any

from distopt.horovod.signatures import keyword_only
from distopt.keras import callbacks
from distopt.keras.callbacks.rates import check_amount
from distopt.world.process_sets import ProcessSet, global_process_set


def adjusted(original: Any, name: str, module: str) -> Any:
    replacements = [BroadcastGlobalVariablesCallback, LearningRateScheduleCallback]
    if module == "horovod.keras.callbacks":
        replacements.append(BestModelCheckpoint)
    return next((each for each in replacements if each.__name__ == name), original)


class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    """Gives every rank the variables of `root_rank`, but `local_variables`, when `fit` begins."""

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Iterable[Any] | None = None,
        *,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(root_rank, device, process_set)
        if not isinstance(local_variables, Iterable | None):
            raise TypeError(
                f"local_variables must be a list of variables, not {type(local_variables).__name__}"
                "; pass process_set by keyword."
            )
        for variable in () if local_variables is None else local_variables:
            self.register_local_var(variable)


class LearningRateScheduleCallback(callbacks.LearningRateScheduleCallback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    A number as `multiplier` stands for `multiplier ** (epoch - start_epoch)`.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        if not callable(multiplier):
            multiplier = _powers_of(check_amount("multiplier", multiplier), start_epoch)
        rest = (start_epoch, end_epoch, staircase, momentum_correction, steps_per_epoch)
        super().__init__(initial_lr, multiplier, *rest)


def _powers_of(base: float, start_epoch: int) -> Callable[[float], float]:
    return lambda epoch: base ** (epoch - start_epoch)


class BestModelCheckpoint(callbacks.BestModelCheckpoint):
    __doc__ = callbacks.BestModelCheckpoint.__doc__
    __init__ = keyword_only(callbacks.BestModelCheckpoint.__init__, "save_weights_only")
