"""Callbacks for `fit`, with Horovod's arguments. Each works in both Keras 3 and tf_keras.

A rank outside a callback's `process_set` exchanges nothing, and writes no checkpoint.
"""

from distopt.keras.callbacks.broadcast import BroadcastGlobalVariablesCallback
from distopt.keras.callbacks.checkpoint import BestModelCheckpoint
from distopt.keras.callbacks.joining import JoinCallback
from distopt.keras.callbacks.metrics import MetricAverageCallback
from distopt.keras.callbacks.rates import LearningRateScheduleCallback, LearningRateWarmupCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "JoinCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
