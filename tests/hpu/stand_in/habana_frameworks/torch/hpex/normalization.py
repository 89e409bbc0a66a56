import torch


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, data_in, gamma, eps):
        assert data_in.dim() == 3
        assert gamma.shape == data_in.shape[2:]
        assert gamma.dtype == data_in.dtype
        wide = data_in.float()
        return (wide / (wide.square().mean(2, True) + eps).sqrt() * gamma).to(data_in.dtype)
