"""New apps from packaged templates."""
