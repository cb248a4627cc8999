"""What a wheel needs, where it runs, and what users lose when it changes."""
