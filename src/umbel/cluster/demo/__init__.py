"""A whole cluster on one machine with delayed links: `umbel cluster local` and `demo`."""
