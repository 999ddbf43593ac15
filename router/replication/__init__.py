"""What gateways share through Redis: the tree, and reports of their load."""
