"""The report's plots, drawn with Matplotlib."""
