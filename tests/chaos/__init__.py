"""Trainers, generators, buffers, tables and a store under random faults: ./dev chaos."""
