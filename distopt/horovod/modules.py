"""Which of distopt's modules stands behind each of Horovod's."""

from typing import Final

# The release whose API distopt follows. Libraries compare it to decide what they may call.
VERSION: Final = "0.28.1"

SOURCES: Final = {
    "horovod": "distopt.horovod.top_level",
    "horovod.common": "distopt.common",
    "horovod.common.elastic": "distopt.elastic",
    "horovod.common.exceptions": "distopt.horovod.exceptions",
    "horovod.common.process_sets": "distopt.common",
    "horovod.common.util": "distopt.horovod.util",
    "horovod.keras": "distopt.keras",
    "horovod.keras.callbacks": "distopt.keras.callbacks",
    "horovod.keras.elastic": "distopt.keras.elastic",
    "horovod.ray": "distopt.horovod.ray",
    "horovod.ray.elastic": "distopt.horovod.ray",
    "horovod.runner": "distopt.horovod.runner",
    "horovod.tensorflow": "distopt.tensorflow",
    "horovod.tensorflow.compression": "distopt.horovod.compression",
    "horovod.tensorflow.elastic": "distopt.tensorflow.elastic",
    "horovod.tensorflow.functions": "distopt.tensorflow",
    "horovod.tensorflow.keras": "distopt.keras",
    "horovod.tensorflow.keras.callbacks": "distopt.keras.callbacks",
    "horovod.tensorflow.keras.elastic": "distopt.keras.elastic",
    "horovod.tensorflow.mpi_ops": "distopt.tensorflow",
    "horovod.tensorflow.sync_batch_norm": "distopt.tensorflow",
    "horovod.torch": "distopt.torch",
    "horovod.torch.compression": "distopt.horovod.compression",
    "horovod.torch.elastic": "distopt.torch.elastic",
    "horovod.torch.elastic.sampler": "distopt.torch.elastic",
    "horovod.torch.elastic.state": "distopt.torch.elastic",
    "horovod.torch.functions": "distopt.torch",
    "horovod.torch.mpi_ops": "distopt.torch",
    "horovod.torch.optimizer": "distopt.torch",
    "horovod.torch.sync_batch_norm": "distopt.torch",
}

_LOADERS = "Horovod's data loaders and data service. Use your framework's own loader."

# These modules, and any below them, can be imported. Their names raise when they are called.
REFUSALS: Final = {
    "horovod.data": _LOADERS,
    "horovod.mxnet": "MXNet. It works with PyTorch, TensorFlow and Keras.",
    "horovod.runner.launch": "horovodrun's insides. Use horovod.run or distoptrun.",
    "horovod.spark": "Horovod on Spark. Start the script with distoptrun, mpirun or srun.",
    "horovod.tensorflow.data": _LOADERS,
}
