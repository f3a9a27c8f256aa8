"""Everything that touches Flower's private names. tests/flower/test_private_names.py pins them."""
