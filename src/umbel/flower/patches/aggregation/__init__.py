"""Screens replies wherever Flower's own code aggregates them, on both of its APIs.

Those places are the `aggregate_*` methods of its strategies, its consistency check, and its
averaging functions. Umbel cannot know which replies an app's own code can use, so that code gets
them all. A reply is dropped only by the part of Flower that could not use it.

Each place has a guard: a function that takes an `AggregationScreen` and Flower's stock function,
and returns the replacement. The guards are in `message_api.py` and `legacy_api.py`, and
`install.py` puts them in place. The checks themselves are in `umbel.rounds.screening`.
"""
