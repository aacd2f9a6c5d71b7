"""distopt for Hugging Face: a `Trainer` and an `Accelerator` that run under any launcher.

Import it before you make `TrainingArguments`, which ask accelerate who is in the job.
"""

try:
    from distopt.torch.huggingface.accelerator import Accelerator
    from distopt.torch.huggingface.trainer import Trainer
except ModuleNotFoundError as _error:
    if _error.name not in ("accelerate", "transformers"):
        raise
    raise ModuleNotFoundError(
        f"{__name__} needs {_error.name}: pip install 'distopt[huggingface]'.", name=_error.name
    ) from None

from distopt.torch.huggingface.job import show_job_to_accelerate as _show_job_to_accelerate
from distopt.training.pickles import publish as _publish

_show_job_to_accelerate()

__all__ = ["Accelerator", "Trainer"]

_publish(__name__)
