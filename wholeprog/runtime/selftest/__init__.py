"""The steps that show whether a device does what the planner expects of it."""
