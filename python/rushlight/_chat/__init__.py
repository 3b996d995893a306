"""Chats: templates, the history that they render, and each model family's format of tool calls."""
