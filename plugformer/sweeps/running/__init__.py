"""Running a sweep's cells: in this process, in a local process pool, or through a Hydra launcher."""
