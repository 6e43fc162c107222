"""Many runs from one command, and what they show."""
