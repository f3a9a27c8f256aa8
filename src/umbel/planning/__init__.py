"""The planner, which finds how many devices train a model soonest."""
