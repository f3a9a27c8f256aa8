"""The sections of a run's page. Each has a `section` function, and most have `findings`."""
