"""Triton kernels. Each module imports Triton, so the backend loads one only when it launches it."""
