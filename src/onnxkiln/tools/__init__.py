"""Ways to see inside a model, built on sessions and inference."""
