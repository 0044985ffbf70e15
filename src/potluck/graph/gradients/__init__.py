"""A loss and its gradients as one graph: capture it once, then fit it to each shape and to a device."""
