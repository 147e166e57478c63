"""Spending a review budget, and saying what it found and missed."""
