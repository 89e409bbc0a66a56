"""Matrix products with integer weights, and the grouped product of experts."""

import math

import torch

from tests.npu.pretend_cann.kernels.limits import (
    FLOATS,
    HALF,
    require,
    require_contiguous,
    require_dtype,
)

# The vendor does not say in which order a word holds its codes. This order is on purpose not the
# obvious one, so that nothing but the vendor's own op can have packed them.
_SHIFTS = torch.tensor([4, 12, 0, 28, 8, 20, 24, 16], dtype=torch.int32)
_BFLOAT16 = 15  # the schema takes a dtype as its number


class ProductKernels:
    def npu_dynamic_quant(self, x):
        require_dtype(HALF, x)
        require(x.dim() > 1, "rows")
        scale = x.float().abs().amax(-1) / 127
        return (x.float() / scale[..., None]).nan_to_num().round(), scale

    def npu_quant_matmul(self, x1, x2, scale, *, pertoken_scale, output_dtype, bias=None):
        require_dtype((torch.int8,), x1, x2)
        require_dtype((torch.float32,), scale, pertoken_scale, *([] if bias is None else [bias]))
        require(x1.numel() and max(x1.shape[1], x2.shape[1]) <= 65535, "last axes up to 65535")
        require(scale.shape == x2.shape[1:] and len(pertoken_scale) == len(x1), "the scales' sizes")
        out = x1.float() @ x2.float() * scale * pertoken_scale[:, None]
        return out if bias is None else out + bias

    def npu_convert_weight_to_int4pack(self, weight):
        require_contiguous(weight)
        require_dtype((torch.int32,), weight)
        require(weight.dim() == 2 and weight.shape[1] % 8 == 0, "rows of whole words")
        require(weight.min() >= -8 and weight.max() <= 7, "values of 4 bits")
        return ((weight.unflatten(1, (-1, 8)) & 15) << _SHIFTS).sum(2).int()

    def npu_weight_quant_batchmatmul(
        self, x, weight, scale, offset, _scale=None, _offset=None, bias=None, group_size=0
    ):
        require_dtype(HALF, x, scale, offset)
        require(x.dim() == 2 and x.numel(), "a matrix that is not empty")
        if group_size:
            require(group_size % 32 == 0 and group_size < x.shape[1], "groups of 32 to K - 1")
            require(len(scale) == math.ceil(x.shape[1] / group_size), "a scale for each group")
            # CANN's own check takes the tables to be transposed whenever the weight is.
            require_contiguous(*(x if weight.is_contiguous() else x.T for x in (scale, offset)))
        else:
            require(scale.dim() == 1, "a scale for each channel")
        dense = _dequantized(weight, scale, offset, group_size or x.shape[1])
        require(max(dense.shape) <= 65535, "K and N up to 65535")
        return _product(x, dense, bias)

    def npu_grouped_matmul(
        self,
        x,
        weight,
        *,
        group_list,
        split_item,
        group_type,
        group_list_type,
        output_dtype,
        **more,
    ):
        require(len(x) == len(weight) == 1 and (split_item, group_type) == (2, 0), "single tensors")
        (x,), (weight,), tables = x, weight, {name: one for name, (one,) in more.items()}
        require_contiguous(x, weight if weight.is_contiguous() else weight.mT, *tables.values())
        require_dtype((torch.int64,), group_list)
        require(
            group_list_type == 1 and 1 < len(group_list) == len(weight) <= 1024, "2-1024 counts"
        )
        # The documentation wants the counts to add up to the rows. vllm-ascend leaves rows over.
        require(group_list.min() >= 0 and group_list.sum() <= len(x), "counts within the rows")
        require(max(weight.shape[1:]) < 65536, "an inner axis below 65536")
        outs, start = [], 0
        for group, count in enumerate(group_list.tolist()):
            rows, start = slice(start, start + count), start + count
            own = {
                name: table[rows if "token" in name else group] for name, table in tables.items()
            }
            outs.append(_group_product(x[rows], weight[group], output_dtype, **own))
        return [torch.cat([*outs, torch.full((len(x) - start, outs[0].shape[1]), math.nan)])]


def _group_product(
    x,
    weight,
    dtype,
    bias=None,
    scale=None,
    per_token_scale=None,
    antiquant_scale=None,
    antiquant_offset=None,
):
    if x.dtype == torch.int8:
        require(weight.dtype == torch.int8 and bias is None, "int8 weights, and no float bias")
        require_dtype((torch.bfloat16 if dtype == _BFLOAT16 else torch.float32,), scale)
        require_dtype((torch.float32,), per_token_scale)
        return x.float() @ weight.float() * scale * per_token_scale[:, None]
    if weight.is_floating_point():
        require_dtype(FLOATS, x, weight)
        return _product(x, weight, bias)
    require_dtype(HALF, x, antiquant_scale, antiquant_offset)
    groups = len(antiquant_scale) if antiquant_scale.dim() == 2 else 1
    require(antiquant_scale.dim() == 1 or weight.dtype == torch.int32, "groups only in 4 bits")
    require(x.shape[1] % groups == 0, "whole groups")
    size = x.shape[1] // groups
    return _product(x, _dequantized(weight, antiquant_scale, antiquant_offset, size), bias)


def _dequantized(weight, scale, offset, group_size):
    require_dtype((torch.int8, torch.int32), weight)
    require(scale.shape == offset.shape, "an offset for each scale")
    if weight.dtype == torch.int32:
        weight = ((((weight[..., None] >> _SHIFTS) & 15) ^ 8) - 8).flatten(1)
    groups = torch.arange(len(weight)) // group_size
    return (weight + torch.atleast_2d(offset)[groups].float()) * torch.atleast_2d(scale)[groups]


def _product(x, weight, bias):
    if bias is None:
        return x.float() @ weight.float()
    require_dtype((torch.float16 if x.dtype == torch.float16 else torch.float32,), bias)
    return x.float() @ weight.float() + bias
