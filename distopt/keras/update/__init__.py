"""The way of a gradient, written once for every family of optimizers and every framework.

A family's `apply` hands each pass to `Pipeline.add_pass`, which gives it to the `Window`. A full
window goes to `Pipeline._close`: `Exchange.run` reduces it, the `Scaler` hears of an overflow, the
clip is applied, and `Pipeline._apply` calls the plain optimizer.
"""
