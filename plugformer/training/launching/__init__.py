"""Starting new processes for a run: its ranks, on this machine or as Slurm's tasks, and what is sent to them."""
