"""An optimizer's settings as JSON, for the record in a saved model."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from distopt.base.errors import DistoptError
from distopt.collectives.arguments import (
    ReduceOp,
)
from distopt.collectives.compression import (
    BUILT_IN,
    Compression,
    Compressor,
    PowerSgd,
    name_of_built_in,
)
from distopt.keras.settings import RULES, Settings
from distopt.traced import naming
from distopt.training.clipping import Clip
from distopt.training.diloco import DiLoCo
from distopt.training.loss_scale import (
    ScalePolicy,
)


def to_json(settings: Settings) -> dict[str, Any]:
    stored = settings.as_arguments()
    if members := naming.members_of(stored.pop("process_set")):
        stored["process_set"] = members
    if settings.local_steps:
        stored["local_steps"] = dataclasses.asdict(settings.local_steps)
    compression = settings.compression
    return stored | {
        "compression": {"powersgd": dataclasses.asdict(compression)}
        if isinstance(compression, PowerSgd)
        else name_of_built_in(compression),
        "op": settings.op.name,
        "clip": _store_rule(settings.clip),
        "loss_scale": _store_rule(settings.loss_scale),
    }


def from_json(
    stored: Mapping[str, Any], given: Mapping[str, Any], custom_objects: Mapping[str, Any]
) -> Settings:
    """What is `given` takes the place of what is `stored`. No code is imported for either."""
    arguments = {name: value for name, value in stored.items() if name not in given}
    if "op" in arguments:
        arguments["op"] = ReduceOp[arguments["op"]]
    if "process_set" in arguments:
        arguments["process_set"] = naming.set_of(arguments["process_set"])
    if "compression" in arguments:
        arguments["compression"] = _restore_compression(arguments["compression"])
    if "local_steps" in arguments:
        arguments["local_steps"] = DiLoCo(**arguments["local_steps"])
    for name in {"clip", "loss_scale"} & set(arguments):
        arguments[name] = _restore_rule(name, arguments[name], custom_objects)
    return Settings(**arguments, **given)


def _restore_compression(stored: Any) -> Compressor:
    if stored is None:
        raise DistoptError(
            "The model was saved with a compressor of your own. Pass compression= to load_model."
        )
    return (
        BUILT_IN[stored] if isinstance(stored, str) else Compression.powersgd(**stored["powersgd"])
    )


def _store_rule(rule: Any) -> dict[str, Any]:
    """A user's rule keeps its attributes if JSON gives them back as they are."""
    fields: Any = getattr(rule, "__dict__", None)
    is_own = RULES.get(type(rule).__name__) is type(rule)
    if is_own:  # JSON has no infinity
        fields = {name: "inf" if value == math.inf else value for name, value in fields.items()}
    try:
        is_faithful = json.loads(json.dumps(fields, allow_nan=False)) == fields
    except (TypeError, ValueError):
        is_faithful = False
    is_faithful &= not getattr(rule, "__slots__", ())
    return {
        "class": type(rule).__name__,
        "built_in": is_own,
        "fields": dict(fields) if is_faithful and fields is not None else None,
    }


def _restore_rule(argument: str, stored: Mapping[str, Any], classes: Mapping[str, Any]) -> Any:
    name, fields = stored["class"], stored["fields"]
    if stored["built_in"]:
        arguments: Any = {k: math.inf if v == "inf" else v for k, v in fields.items()}
        return RULES[name](**arguments)
    kind = classes.get(name)
    if fields is None or not (isinstance(kind, type) and issubclass(kind, Clip | ScalePolicy)):
        other_way = "" if fields is None else ", or put the class into custom_objects"
        raise DistoptError(
            f"The model was saved with your own {name!r}. Pass {argument}= to load_model"
            f"{other_way}."
        )
    rule = object.__new__(kind)
    vars(rule).update(fields)
    return rule
