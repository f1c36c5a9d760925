"""What the tests share: tiny models, tokenizers, rows and clusters."""
