"""Agents: each turns a user message into a reply, through the episode's endpoint."""
