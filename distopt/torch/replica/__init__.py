"""The replica in PyTorch: what must be equal on every rank, and the check at each update.

`check` is the way in. `optimizers`, `modules` and `attached` are the parts that it lists, without
what is `local`. `statistics` keeps equal the buffers that forward passes change.
"""
