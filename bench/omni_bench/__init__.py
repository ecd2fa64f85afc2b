"""What `python -m omni_rt.bench` runs."""
