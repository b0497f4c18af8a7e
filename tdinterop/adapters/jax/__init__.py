"""JAX pytrees to containers and back, and JAX functions as differentiable torch ones."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("jax"):
    from tdinterop.adapters.jax._export import to_jax
    from tdinterop.adapters.jax._import import from_jax
    from tdinterop.adapters.jax._wrap import wrap_jax

__all__ = ["from_jax", "to_jax", "wrap_jax"]
