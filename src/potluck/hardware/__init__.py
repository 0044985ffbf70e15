"""List, choose and measure devices, and divide a count by shares."""
