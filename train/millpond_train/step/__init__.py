"""One forward and backward pass. Imports only torch, transformers, peft and numpy."""
