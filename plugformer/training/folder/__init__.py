"""Writing a run's folder: claiming it, and saving its log, its state and its checkpoint."""
