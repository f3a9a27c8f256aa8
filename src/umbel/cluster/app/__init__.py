"""The processes in which the app runs. The node's own process imports neither it nor Flower."""
