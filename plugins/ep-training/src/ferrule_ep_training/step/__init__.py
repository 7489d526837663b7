"""One worker's share of an update: forward and backward passes, the exchange, and the optimizer."""
