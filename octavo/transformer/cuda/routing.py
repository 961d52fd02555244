"""The launch that chooses each token's experts."""

from octavo.core.cuda.launch import Kernel, Launch
from octavo.transformer.args import RouteArgs

ROUTE = Kernel("transformer", "route_tokens", RouteArgs, 128, starts_early=True)


def route(args: RouteArgs) -> list[Launch]:
    return ROUTE.over(args.tokens, args, per_block=ROUTE.threads // 32)
