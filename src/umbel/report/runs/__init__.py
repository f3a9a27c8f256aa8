"""`umbel report`: reads run folders, and describes what happened in the runs."""
