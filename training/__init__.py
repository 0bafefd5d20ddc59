"""Trains and checks the embedded painter. Read README.md first."""
