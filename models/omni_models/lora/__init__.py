"""Low-rank adapters, chosen by request."""
