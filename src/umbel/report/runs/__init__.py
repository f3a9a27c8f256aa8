"""`umbel report`: reads run folders, and says what happened in them."""
