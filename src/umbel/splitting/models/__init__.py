"""Networks as other libraries keep them."""
