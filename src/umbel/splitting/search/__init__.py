"""Where each weight goes."""
