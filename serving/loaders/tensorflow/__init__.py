"""The `tensorflow` platform. Only `runtime` imports TensorFlow."""
