"""Finds the data that a user names, wherever it lives, and puts it in files on this machine."""
