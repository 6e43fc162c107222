"""A module for each form of the report: HTML, Markdown, LaTeX, JSON with CSV, and the terminal."""
