"""What runs on Ray: the driver and its workers. Not public."""
