"""All that Umbel knows of Flower: loading an app, encoding its messages, and patching it."""
