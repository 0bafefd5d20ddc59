"""The ways to spread a stock pipeline over ranks. Every rank runs every request's whole call."""
