"""distopt for Lightning: `Trainer(strategy=DistoptStrategy())`, started with mpirun."""

try:
    from lightning.pytorch.strategies import StrategyRegistry as _StrategyRegistry
except ModuleNotFoundError as _error:
    if _error.name != "lightning":
        raise
    raise ModuleNotFoundError(
        "DistoptStrategy needs Lightning: pip install 'distopt[lightning]'.", name="lightning"
    ) from None

from distopt.torch.lightning.strategy import DistoptStrategy
from distopt.training.pickles import publish as _publish

_StrategyRegistry.register(
    DistoptStrategy.strategy_name, DistoptStrategy, "Data-parallel under mpirun", override=True
)

__all__ = ["DistoptStrategy"]

_publish(__name__)
