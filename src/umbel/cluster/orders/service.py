"""A standing node: takes part in one run after another, as the operator's orders say."""

import gc
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NoReturn

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import RENEWED, REVOKED
from umbel.cluster.options import NodeOptions
from umbel.cluster.orders.standing import Standing
from umbel.cluster.state.order import OrderFile
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import UmbelError
from umbel.runs.disk import DiskFullError


async def stand(
    folder: NodeFolder,
    command_line: NodeOptions,
    take_part: Callable[[NodeOptions, Standing], Awaitable[object]],
) -> NoReturn:
    """Follow each order in turn. `take_part` makes all of a node's parts, and returns at the next.

    So nothing of one run, whether in the app's processes or in this one, is left for the next.

    Raises:
        UmbelError: The node was revoked or renewed, cannot listen, or cannot join its first run.
        DiskFullError: The caller may try again once there is room.
    """
    orders, is_first = OrderFile(folder), True
    first_run = NodeRunFolder(folder.path, command_line.run)
    had_ended = _has_ended(first_run)
    while True:
        standing = Standing(orders, orders.order, command_line, is_first)
        try:
            options = standing.options()
            standing.reopen(folder)
            await take_part(options, standing)
        except UmbelError as error:
            # Before that, whoever has started the node is likely to be watching.
            is_service = orders.order or had_ended or _has_ended(first_run)
            is_shut_out = str(error) in (REVOKED, RENEWED)
            if isinstance(error, DiskFullError) or is_shut_out or not is_service:
                raise
            if orders.order is standing.order:
                standing = replace(standing, fault=str(error).encode(errors="replace").decode())
                await take_part(standing.options(), standing)
        is_first = False
        gc.collect()  # an idle process seldom does, and the earlier parts hold each other


def _has_ended(run_folder: NodeRunFolder) -> bool:
    return bool((view := run_folder.read_view()) and view.ending)
