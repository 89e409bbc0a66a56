"""The definition of a router's choice of experts."""

import math

import torch
from torch import Tensor

from backend_plugin.core.ops import Routing


class RoutingOps:
    def choose_experts(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.float().softmax(1) if routing.softmax else logits.float().sigmoid()
        ranking = scores if routing.bias is None else scores + routing.bias
        if routing.kept_groups < routing.groups:
            groups = ranking.unflatten(1, (routing.groups, -1))
            counted = 1 if routing.bias is None else min(2, groups.shape[2])
            merit = groups.topk(counted).values.sum(2)
            losers = merit.topk(routing.groups - routing.kept_groups, largest=False).indices
            handicap = torch.zeros_like(merit).scatter_(1, losers, -math.inf)
            ranking = (groups + handicap[..., None]).flatten(1)
        chosen = ranking.topk(routing.choices).indices
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights /= weights.sum(1, keepdim=True)
        return chosen, weights * routing.scale
