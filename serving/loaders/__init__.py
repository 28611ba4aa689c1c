"""Model platforms. The only package that imports TensorFlow, and only in order to load."""
