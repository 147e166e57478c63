"""Spending a review budget, and estimating what it missed."""
