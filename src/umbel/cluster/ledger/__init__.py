"""The small, consistent store in which a cluster agrees on its role and its rounds."""
