"""Huawei's Ascend NPUs, on torch_npu."""
