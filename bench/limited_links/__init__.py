"""Trainers and generators on hosts with slow links, for bench/fan_out.py."""
