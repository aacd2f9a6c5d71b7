"""Formulas that the tests of Keras and TensorFlow compare with."""

import numpy as np


def adasum(tensors):
    """Maleki et al., 2021, for up to three ranks: the first two, and then the third."""
    a, *others = (np.asarray(tensor, np.float64) for tensor in tensors)
    for b in others:
        dot, squares = np.vdot(a, b), (np.vdot(a, a), np.vdot(b, b))
        a, b = (1 - dot / (2 * (squares[0] or 1))) * a, (1 - dot / (2 * (squares[1] or 1))) * b
        a = a + b
    return a
