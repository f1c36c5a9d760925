"""Turns a config of Axolotl, LLaMA-Factory or TRL into a recipe and a command."""
