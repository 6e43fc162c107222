"""What each kind of component must do. Subclass these to write a plugin."""
