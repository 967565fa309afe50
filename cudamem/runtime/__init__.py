"""Devices, streams, events, and knowing when queued work has finished."""
