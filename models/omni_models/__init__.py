"""Sharded layers, checkpoint reading, and one folder for each model family."""
