"""The `tenserve` and `tensorflow_model_server` commands."""
