"""Trying a model: the lane in the API, and the engine in a deployment of its own."""
