"""Talks to hosts and endpoints from the controller."""
