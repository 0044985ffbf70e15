"""Backward operations, and the forward ones that only training has."""
