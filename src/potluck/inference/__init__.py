"""Programs: shapes, replicas and generation."""
