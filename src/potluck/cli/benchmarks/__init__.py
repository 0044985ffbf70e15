"""One module a `potluck bench` command. Each has `register(app)`, and imports torch only when it runs."""
