"""The public functions. An op checks its arguments, names its results, and picks a planner."""
