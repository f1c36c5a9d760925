"""Millpond: self-hosted LoRA fine-tuning on Ray."""
