"""Callbacks for `fit`, with Horovod's arguments. Each works in both Keras 3 and tf_keras.

A rank outside a callback's `process_set` exchanges nothing, and writes no checkpoint.
"""

from distopt.keras import hooks as _hooks
from distopt.keras.callbacks.broadcast import BroadcastGlobalVariablesCallback
from distopt.keras.callbacks.checkpoint import BestModelCheckpoint
from distopt.keras.callbacks.joining import JoinCallback
from distopt.keras.callbacks.rates import LearningRateScheduleCallback, LearningRateWarmupCallback
from distopt.keras.fit.logs import MetricAverageCallback

_hooks.install_where_imported()  # so that `fit` puts them in their order

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "JoinCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
