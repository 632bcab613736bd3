"""What a method's hooks are given, and the `Repair` that names those hooks."""
