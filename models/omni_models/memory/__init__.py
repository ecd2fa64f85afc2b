"""Fitting a model and its requests into the memory of a device."""
