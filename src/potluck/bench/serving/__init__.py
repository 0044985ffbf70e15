"""`potluck bench serve`: speed beside llama-server, and endurance."""
