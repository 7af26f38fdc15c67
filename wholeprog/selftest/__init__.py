"""`wholeprog selftest`: runs the ladder, then the comparisons and timings, and keeps the report."""

__all__: list[str] = []
