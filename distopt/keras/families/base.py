"""The methods that every distributed optimizer gains, whatever its family."""

from __future__ import annotations

import copy
import pkgutil
from typing import Any, ClassVar

from distopt.base.attributes import Reading
from distopt.keras.families.saved import Saved, checkpoint_attributes
from distopt.keras.frameworks.base import Variable
from distopt.keras.update.pipeline import Pipeline
from distopt.keras.update.scaling import Scaler
from distopt.keras.update.state import NO_NORM
from distopt.traced.arguments import check_attached
from distopt.traced.keras_variables import is_variable


class Distributed:
    """The base of every distributed optimizer, before its own class."""

    _distopt: Pipeline
    _distopt_plain_class: ClassVar[Any]
    _distopt_saved_class: ClassVar[type[Saved]]

    def flush(self) -> None:
        """Updates the weights from the passes of a window that is not yet full.

        Every rank must call it. With no passes on any rank, it changes nothing.
        """
        self._distopt.framework.untraced(lambda: self._distopt.flush())()

    def register_local_var(self, var: Variable) -> None:
        """Keeps a variable out of the exchange and the broadcast: each rank trains its own."""
        if not is_variable(var):
            raise TypeError(f"var must be a variable, not {type(var).__name__}.")
        self._distopt.register_local(var)

    def attach(self, *things: Any) -> None:
        """Keeps more models, layers or variables equal on all ranks, as `attach=` does."""
        self._distopt.attach(check_attached(things))

    def broadcast_replica(self, root_rank: int | None = None) -> None:
        """Gives all ranks the weights, optimizer state and settings of one, by default the first.

        All ranks call it, as after a `MismatchError`. It leaves alone what is local.
        """
        ranks = self._distopt.ranks
        if ranks.size() > 1:
            self._distopt.replica.broadcast(ranks.first() if root_rank is None else root_rank)

    def merge(self) -> None:
        """Makes the ranks equal, where a lossy method lets them differ. All call it, eagerly.

        Afterwards any one rank's model and optimizer stand for all, so call it before you evaluate
        or save; `fit` does. Ranks take the mean of their residuals and, with `local_steps`, of
        their weights and statistics, and the optimizer state of rank 0. Otherwise it does nothing.
        """
        self._distopt.replica.merge()

    @Reading
    def stepped(self) -> bool:
        """Whether the last pass, or `flush()`, updated the weights."""
        stepped: bool = self._distopt_show(self._distopt.stepped, bool)
        return stepped

    @Reading
    def grad_norm(self) -> float | None:
        """The norm that `clip=` measured in the last update, before it clipped."""
        norm = self._distopt_show(self._distopt.grad_norm, float)
        return None if isinstance(norm, float) and norm == NO_NORM else norm

    @Reading
    def loss_scale(self) -> float:
        """The factor by which the next loss is multiplied."""
        scaler = self._distopt.scaler
        scale: float = self._distopt_show(scaler.scale, float) if scaler else 1.0
        return scale

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle stays distributed. Making one never communicates."""
        restore = pkgutil.resolve_name("distopt.keras:_restore_optimizer")
        local = self._distopt.variables.declared_local()[1:3]
        return restore, (self._distopt_plain_twin(), self._distopt.settings.as_arguments(), *local)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy may train the same variables, or copies of them."""
        restore, (twin, arguments, local, names) = self.__reduce_ex__(None)
        twin, copies = copy.deepcopy((twin, local), memo)
        return restore(twin, arguments, local + copies, names)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        own = self._distopt_plain_class._gather_saveables_for_checkpoint(self)
        is_inner = self is self._distopt.family.optimizer
        return {**own, **(checkpoint_attributes(self._distopt.resuming) if is_inner else {})}

    @property
    def _distopt_saved(self) -> Saved | None:
        """Files name it after this property."""
        pipeline = self._distopt
        if self is not pipeline.family.optimizer or not pipeline.resuming.has_state():
            return None
        saved: Saved = self._distopt_saved_class(
            pipeline.resuming, pipeline.family.has_loaded_state
        )
        return saved

    def _distopt_scaler(self) -> Scaler | None:
        return self._distopt.own_scaler

    def _distopt_plain_twin(self) -> Any:
        """The plain optimizer, with the very same state."""
        twin: Any = object.__new__(self._distopt_plain_class)
        vars(twin).update({k: v for k, v in vars(self).items() if not k.startswith("_distopt")})
        for name in ("inner_optimizer", "_optimizer"):
            if isinstance(vars(twin).get(name), Distributed):
                vars(twin)[name] = vars(twin)[name]._distopt_plain_twin()
        return twin

    def _distopt_show(self, cell: Variable, kind: type) -> Any:
        """A Python value, except while a graph is traced."""
        framework = self._distopt.framework
        value = framework.read(cell)
        return value if framework.is_traced(value) else kind(value)
