"""Adapters for engines and trainers. Importing this package imports none of their frameworks."""
