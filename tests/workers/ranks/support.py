from tests.support.ranks import Painter

__all__ = ["Painter"]
