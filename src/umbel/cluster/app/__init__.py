"""The processes in which the app runs. The node itself never imports it, or Flower."""
