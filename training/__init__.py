"""How the embedded painter is made and checked."""
