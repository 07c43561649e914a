"""Attention: plans.py cuts it into launches, and a module for each family has the sizes."""
