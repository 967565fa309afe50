"""Damaged copies of good files, for every parser that cudamem has."""
