"""The scenes of `pressure.py`. Each returns its figures by name."""
