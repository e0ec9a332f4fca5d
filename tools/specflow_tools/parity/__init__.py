"""Compares the engine with the stock libraries on any checkpoint. See docs/parity.md."""
