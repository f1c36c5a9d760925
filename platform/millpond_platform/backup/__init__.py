"""Backs up a running service, and restores it."""
