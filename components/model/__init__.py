"""What joins the parts: the network, its stacks, and the contexts that layers are given."""
