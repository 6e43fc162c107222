"""A sweep's report. Its analysis becomes tables and plots, and `formats/` writes those out."""
