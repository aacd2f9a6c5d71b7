"""`shard=True`: each rank keeps and updates a part of the optimizer's state.

`update` runs the step. A layout says who keeps what: `parts` cuts every tensor evenly, for the
optimizers that `kernels` knows, and `owners` hands out whole tensors, for all others.
"""
