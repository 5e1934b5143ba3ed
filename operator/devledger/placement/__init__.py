"""Pins, topology and the reasons why a pod waits. Pure functions."""
