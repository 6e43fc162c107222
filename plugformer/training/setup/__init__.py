"""What goes into a job: its task and data, its budget, and what it inherits from an earlier run."""
