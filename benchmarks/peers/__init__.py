"""omnistage beside the programs that one would use in its place."""
