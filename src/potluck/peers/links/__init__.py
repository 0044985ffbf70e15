"""The ways in which peers reach each other, behind the one interface in `interface`."""
