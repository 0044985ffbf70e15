"""`potluck.wrap`: a model's own methods, replaced by ones that run on a device. `autograd/` does the work."""
