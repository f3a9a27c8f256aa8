"""A plan: which node holds each weight, what that costs, and the file that stores it."""
