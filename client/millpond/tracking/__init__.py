"""Sends the metrics of runs to MLflow and W&B, from the user's machine."""
