"""Training between sites, without a server."""
