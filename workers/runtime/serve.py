from ..serve import serve_inline

__all__ = ["serve_inline"]
