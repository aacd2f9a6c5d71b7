"""What `local=` declares: the things that may differ between ranks."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from distopt.torch.optimizer_state import STATE
from distopt.torch.replica.modules import Slot

BUFFERS = "model.buffers"


class Local:
    """Modules, tensors, and names: of a tensor or a module, or a key in a group or a state."""

    def __init__(self, given: Any = None) -> None:
        items = list(_flatten(() if given is None else given))
        self._modules = [each for each in items if isinstance(each, nn.Module)]
        self.names = frozenset(each for each in items if isinstance(each, str))
        self._tensors = [each for each in items if isinstance(each, Tensor)]
        self._slots: set[Hashable] = set()  # a module may replace the tensor that was given

    def tensors(self) -> list[Tensor]:
        """Those that it gives as such or by their module."""
        of_modules = (t for each in self._modules for t in (*each.parameters(), *each.buffers()))
        return [*self._tensors, *of_modules]

    def has_name(self, path: str | None) -> bool:
        """Whether it names that tensor, or a module above it."""
        return bool(path and self.names and self.names & _prefixes(path))

    def leave_out(self, slots: Iterable[Slot]) -> list[Slot]:
        """A slot that has been local once stays so."""
        shared = []
        for slot in slots:
            is_declared = slot.is_buffer and BUFFERS in self.names
            if is_declared or slot.is_apart or self.has_name(slot.path):
                self._slots.add(slot.key)
            elif slot.key not in self._slots:
                shared.append(slot)
        return shared

    def check_names(self, tensor_names: Iterable[str], keys: Iterable[Any]) -> None:
        """A misspelt name would leave its tensor to be overwritten."""
        known = (
            {STATE, BUFFERS, *keys}.union(*map(_prefixes, tensor_names)) if self.names else set()
        )
        if unknown := sorted(self.names - known):
            raise ValueError(
                f"local has the name {unknown[0]!r}, which is not that of a module, tensor or "
                "hyper-parameter that the optimizer was given. Pass the model as the second "
                "argument, or put the module or tensor itself into local."
            )


def _prefixes(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[:count]) for count in range(1, len(parts) + 1)}


def _flatten(given: Any) -> Iterator[nn.Module | Tensor | str]:
    if isinstance(given, nn.Module | Tensor | str):
        yield given
    elif isinstance(given, Iterable):
        for each in given:
            yield from _flatten(each)
    else:
        raise TypeError(f"local takes modules, tensors and names, not {type(given).__name__}.")
