"""What joins the parts: model, stack, context and cache."""
