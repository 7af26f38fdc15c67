"""What `check=True` looks for."""
