"""Tree attention on a GPU, as a custom operator.

As an operator, it lets a layer compile to one graph for packs of every shape. Its backward pass
gathers the keys again, so that the gathered copies are never stored.

cuDNN, whose kernels are the fastest but accept only dense blocks, attends to the root prefix that
all paths share. The flash kernel attends to the variable-length remainder, and the two results are
merged by their log-sum-exps. Tensors are [tokens, heads, head size].
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten
# A log-sum-exp under which every attention weight is zero.
_MASKING_LOGSUMEXP = 1e30


@torch.library.custom_op("atmem::tree_flash", mutates_args=())
def compute_tree_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_indices: Tensor,
    offsets: Tensor,
    host_offsets: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp. The index tensors come from `AttentionPaths`."""
    q = q.contiguous()
    output, logsumexp, *_ = aten._flash_attention_forward(
        q,
        *_gather_keys_and_values(k, v, key_indices),
        *_get_sequence_offsets(offsets, host_offsets),
        0.0,
        True,
        False,
        scale=scale,
    )
    if root_length := int(host_offsets[2, 0]):
        root_output, root_logsumexp, *_ = aten._scaled_dot_product_cudnn_attention(
            *_build_root_blocks(q, k, v, root_length), None, True, scale=scale
        )
        remainder_length = len(q) - root_length
        root_logsumexp = root_logsumexp.transpose(0, 1).flatten(1)[:, -remainder_length:]
        root_weight = (root_logsumexp - logsumexp[:, root_length:]).sigmoid().to(q.dtype)
        output[root_length:].lerp_(
            _merge_blocks(root_output)[-remainder_length:], root_weight.T[..., None].contiguous()
        )
        logsumexp[:, root_length:] = logsumexp[:, root_length:].logaddexp(root_logsumexp)
    return output, logsumexp


@torch.library.custom_op("atmem::tree_flash_backward", mutates_args=())
def _compute_gradients(
    grad: Tensor, saved: list[Tensor], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the gradients. Given the merged output and log-sum-exp, each kernel is exact."""
    q, k, v, key_indices, offsets, host_offsets, output, logsumexp = saved
    grad, q = grad.contiguous(), q.contiguous()
    unused_rng_state = q.new_empty(2, dtype=torch.uint64)
    tensors = grad, q, *_gather_keys_and_values(k, v, key_indices), output, logsumexp
    grad_q, *gathered_grads = aten._flash_attention_backward(
        *tensors,
        *_get_sequence_offsets(offsets, host_offsets),
        0.0,
        True,
        unused_rng_state,
        unused_rng_state,
        scale=scale,
    )
    # Sum in float32, because a shared token accumulates a term from every sample.
    grad_k, grad_v = (
        k.new_zeros(k.shape, dtype=torch.float32).index_add_(0, key_indices, part.float())
        for part in gathered_grads
    )
    if root_length := int(host_offsets[2, 0]):
        logsumexp = logsumexp.T.clone()
        logsumexp[:root_length] = _MASKING_LOGSUMEXP
        seed = q.new_empty((), dtype=torch.int64)
        root_grad_q, root_grad_k, root_grad_v = aten._scaled_dot_product_cudnn_attention_backward(
            _split_into_blocks(grad, root_length),
            *_build_root_blocks(q, k, v, root_length),
            _split_into_blocks(output, root_length),
            _split_into_blocks(logsumexp[..., None], root_length).contiguous(),
            *(seed, seed, None, None, None, root_length, root_length, 0.0, False),
            scale=scale,
        )
        grad_q[root_length:] += _merge_blocks(root_grad_q)[root_length - len(q) :]
        grad_k[:root_length] += root_grad_k.transpose(1, 2).sum(0, dtype=torch.float32)
        grad_v[:root_length] += root_grad_v.transpose(1, 2).sum(0, dtype=torch.float32)
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


def _split_into_blocks(rows: Tensor, root_length: int) -> Tensor:
    """Return the rows after the root prefix as [blocks, heads, root_length, head size].

    cuDNN builds a plan for each new shape, so the number of shapes must be small. To fill the first
    block without a copy, it overlaps the root prefix, and those rows are ignored.
    """
    block_count = (len(rows) - 1) // root_length
    return torch.unflatten(
        rows[-block_count * root_length :], 0, (block_count, root_length)
    ).transpose(1, 2)


def _merge_blocks(blocks: Tensor) -> Tensor:
    return blocks.transpose(1, 2).flatten(0, 1)


def _build_root_blocks(q: Tensor, k: Tensor, v: Tensor, root_length: int) -> tuple[Tensor, ...]:
    queries = _split_into_blocks(q, root_length)
    return queries, *(x[:root_length].repeat(len(queries), 1, 1, 1).transpose(1, 2) for x in (k, v))


def _gather_keys_and_values(k: Tensor, v: Tensor, key_indices: Tensor) -> tuple[Tensor, Tensor]:
    return k.index_select(0, key_indices), v.index_select(0, key_indices)


def _get_sequence_offsets(offsets: Tensor, host_offsets: Tensor) -> tuple[Tensor, Tensor, int, int]:
    max_branch_length, max_path_length = np.diff(host_offsets.numpy()[:2]).max(1).tolist()
    return offsets[0], offsets[1], max_branch_length, max_path_length


@compute_tree_flash_attention.register_fake
def _infer_output_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_compute_gradients.register_fake
def _infer_gradient_shapes(grad: Tensor, saved: list[Tensor], scale: float) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _run_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_compute_gradients(grad, list(ctx.saved_tensors), ctx.scale), None, None, None, None


compute_tree_flash_attention.register_autograd(_run_backward, setup_context=_save_context)
