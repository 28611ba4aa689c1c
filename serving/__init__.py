"""What a model server is. Nothing here imports Ray."""
