"""Layers that the families share. All parallelism lives here."""
