"""The front of the software device: ring entries, methods, and the launches that they send."""
