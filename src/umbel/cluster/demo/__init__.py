"""A whole cluster on one machine, with slow links."""
