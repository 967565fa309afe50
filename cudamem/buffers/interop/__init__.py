"""Exchanging arrays with other libraries, without copying."""
