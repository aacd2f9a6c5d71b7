"""The first two stages of a gradient's way, which `distopt.torch.pipeline` joins to the others.

`hooks` notice the backward passes over an optimizer's `parameters`, and its `window` counts them.
Its `exchange` then makes an `allreduce` of the gradients, once `schedule` has agreed with the other
ranks on which optimizers are due. With `overlap`, `buckets` take most of the gradients ahead.
"""
