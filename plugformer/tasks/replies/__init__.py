"""What `task=chat` learns: each reply as its template writes it, after the prompt that inference would give."""
