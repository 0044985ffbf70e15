"""Capture a model, plan it over devices, and run the plan."""
