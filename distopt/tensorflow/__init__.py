"""distopt for TensorFlow."""
