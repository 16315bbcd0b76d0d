"""The projections of heads that are too wide to fuse, as XLA matmuls in the dtype of u."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.ops.rounding import round_cotangent, round_value
from jaxscan.ops.scan.associative import scan_associatively
from jaxscan.ops.scan.layers import apply_scan_layer, permute_tokens
from jaxscan.ops.scan.operands import MultiHeadOperands, ScanOperands, Tokens


class Projections(NamedTuple):
    """The projections of every token, in the token order of u."""

    dt_low_rank: Float[Array, "b l g r"]
    delta: Tokens
    B: Float[Array, "b l g n"]
    C: Float[Array, "b l g n"]

    def get_scan_inputs(self) -> dict[str, Array]:
        """Returns the arrays that the launches read, by name."""
        return {"delta": self.delta, "B": self.B, "C": self.C}


def _get_einsum_input(operands: MultiHeadOperands) -> tuple[Array, str]:
    """Returns u and its einsum subscripts. An input that all heads share is not broadcast."""
    u = operands.u
    return (u[:, :, 0], "bld") if u.shape[2] == 1 else (u, "blgd")


def project_heads(operands: MultiHeadOperands) -> Projections:
    """Projects `operands.u` to delta, B and C."""
    u, subscripts = _get_einsum_input(operands)
    x_proj = operands.concatenate_x_proj().astype(u.dtype)
    dt_low_rank, B, C = operands.split_features(jnp.einsum(f"{subscripts},gdf->blgf", u, x_proj))
    delta = jnp.einsum("blgr,gdr->blgd", dt_low_rank, operands.dt_up_weight.astype(u.dtype))
    return Projections(dt_low_rank, delta, B, C)


def backpropagate_projections(
    operands: MultiHeadOperands,
    projections: Projections,
    ddelta: Tokens,
    dB: Float[Array, "b l g n"],
    dC: Float[Array, "b l g n"],
) -> dict[str, Array]:
    """Returns the float32 gradients of u and of the projections' weights, by field name."""
    u, subscripts = _get_einsum_input(operands)

    def contract_arrays(pattern: str, a: Array, b: Array) -> Array:
        a, b = a.astype(u.dtype), b.astype(u.dtype)
        return jnp.einsum(pattern, a, b, preferred_element_type=jnp.float32)

    ddt_low_rank = contract_arrays("blgd,gdr->blgr", ddelta, operands.dt_up_weight)
    dfeatures = jnp.concatenate([ddt_low_rank, dB, dC], -1)
    dx_proj = contract_arrays(f"{subscripts},blgf->gdf", u, dfeatures)
    ddown_weight, dB_weight, dC_weight = operands.split_features(dx_proj)
    du = contract_arrays(f"blgf,gdf->{subscripts}", dfeatures, operands.concatenate_x_proj())
    return {
        "dt_down_weight": ddown_weight,
        "B_weight": dB_weight,
        "C_weight": dC_weight,
        "dt_up_weight": contract_arrays("blgd,blgr->gdr", ddelta, projections.dt_low_rank),
        "u": du.reshape(operands.u.shape),
    }


def compute_rounded_reference(operands: MultiHeadOperands, dtype: str) -> Tokens:
    """Computes the multi-head scan, rounding to `dtype` wherever the unfused kernel stores."""

    def project_rounded(pattern: str, x: Array, weight: Array) -> Array:
        product = jnp.einsum(pattern, x, round_value(weight, dtype))
        return round_cotangent(round_value(product, dtype), dtype)

    u = jnp.broadcast_to(operands.u, operands.sizes[:4])
    u = permute_tokens(u, operands.order, operands.inverse)
    features = project_rounded("blgd,gdf->blgf", u, operands.concatenate_x_proj())
    dt_low_rank, B, C = operands.split_features(features)
    delta = project_rounded("blgr,gdr->blgd", dt_low_rank, operands.dt_up_weight)
    u = round_cotangent(u, dtype)
    scan_operands = ScanOperands(
        u, operands.A, operands.D, operands.delta_bias, delta, B, C, delta_softplus=True
    )
    y, _ = apply_scan_layer(scan_associatively, scan_operands)
    return permute_tokens(y, operands.inverse, operands.order)
