"""What an operator does from outside a node: create a cluster, change it, and look at it."""
