"""Predicted against measured figures, from a folder of public measurements."""
