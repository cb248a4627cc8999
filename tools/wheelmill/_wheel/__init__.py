"""What a wheel holds and says of itself. Nothing here judges, or runs the code that it reads."""
