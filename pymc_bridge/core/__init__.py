"""Numerics: arrays and callables in, numbers and flags out."""
