"""The `potluck bench` commands. Each module has `register(app)`, and imports torch only when one runs."""
