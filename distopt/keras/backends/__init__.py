"""The same few collectives for each framework that Keras runs on. Private.

Each module imports only its own framework, and has `allreduce`, `broadcast`, `sum_over_ranks`
(the only one with a gradient) and `can_compile`.
"""
