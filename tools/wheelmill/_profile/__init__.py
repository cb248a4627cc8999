"""What a wheel needs, and what users lose when it changes."""
