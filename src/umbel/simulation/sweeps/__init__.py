"""`umbel sweep`: many simulations of one app, and their mean and spread over seeds."""
