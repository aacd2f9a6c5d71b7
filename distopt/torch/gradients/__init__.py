"""The way of a gradient, from `backward()` to the moment at which every rank has the same.

`passes` notices backward passes, and tells each optimizer's `member` of the `roster`. That is a
`window`, which counts them and knows what state the gradients are in. `schedule` decides with the
other ranks which optimizers exchange now, and `exchange` does it by the optimizer's `rule`. With
`overlap`, a `flight` of `buckets` takes most of the gradients ahead.
"""
