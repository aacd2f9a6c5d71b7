"""The same few collectives for each framework that Keras runs on. Private.

Each module imports only its own framework, and has `allreduce`, `broadcast`, `sum_over_ranks`
(the only one with a gradient), `run_routine` and `can_compile`. After its tensors, `allreduce`
takes the arguments of `graph_calls.reduction` but the kind, and `broadcast` those of
`graph_calls.broadcast`.
"""
