"""`export_weights`."""

import os
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.elastic.snapshots import Slot


def export_weights(
    checkpoint: str | os.PathLike[str], path: str | os.PathLike[str], name: str = "model"
) -> None:
    """Writes the model of a folder's last checkpoint as one safetensors file.

    It needs neither a job nor a framework. PyTorch's tensors have their names in `state_dict()`,
    and Keras's have names that sort in the order of `model.weights`. `name` is the model's in the
    state.

    >>> export_weights("run", "model.safetensors")
    >>> model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
    """
    from safetensors import TensorSpec, serialize_file

    from distopt.elastic import checkpoints

    if (found := checkpoints.read_latest(Path(checkpoint).expanduser())) is None:
        raise DistoptError(f"{os.fspath(checkpoint)!r} holds no checkpoint. Give a state's folder.")
    trees = {**found.tree["values"], **found.tree["parts"]}
    model = trees.get(name)
    slots = model if isinstance(model, dict) else {name: model}
    tensors = {}
    for key, slot in slots.items():
        if isinstance(slot, Slot):
            form, data = found.forms[slot.index], found.data[slot.index]
            where = {"data_ptr": data.ctypes.data, "data_len": data.nbytes}
            tensors[str(key)] = TensorSpec(dtype=form.dtype, shape=form.shape, **where)
    if not tensors:
        raise DistoptError(f"The state has no weights called {name!r}. It has {list(trees)}.")
    is_torch = any(form.kind == "torch" for form in found.forms)
    target = Path(path).expanduser()
    serialize_file(tensors, target, {"format": "pt" if is_torch else "np"})
    target.chmod(found.path.stat().st_mode & 0o666)  # the library ignores the umask
