"""What the adapters that trace graphs, TensorFlow, JAX and Keras, share. It loads no framework."""
