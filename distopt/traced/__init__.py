"""What the adapters that trace graphs, TensorFlow and Keras, share. It loads no framework."""
