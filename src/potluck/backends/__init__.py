"""What runs a graph on one device."""
