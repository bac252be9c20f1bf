"""Satellite products as providers deliver them."""
