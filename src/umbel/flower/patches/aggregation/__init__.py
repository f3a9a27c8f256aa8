"""Screens replies at the places where Flower's own code takes them in, on both of its APIs.

Those are the `aggregate_*` methods of its strategies, its check of replies, and its averaging
functions. What an app's own code can make of a reply is not known, so that code is given them all,
and a reply is dropped only by the part of Flower that could not use it.

A guard takes the gate and one of Flower's functions, and returns what is to stand in its place.
"""
