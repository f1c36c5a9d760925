"""What the service decides: admitting work, queueing it, and seeing it to its end."""
