"""Pools of device and pinned memory."""
