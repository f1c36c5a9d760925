"""The OpenPond training protocol as pydantic models."""
