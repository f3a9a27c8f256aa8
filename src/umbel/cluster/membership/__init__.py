"""Who belongs to a cluster: certificates, the roster, and the folder of each node."""
