"""One pass over a Dask collection: a summary where each block is, merged in a tree."""

import operator
import uuid
from collections.abc import Callable
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef

from gpuscale.sources.base import S
from gpuscale.sources.streamed import merged

FAN_IN = 4


class TaskTree:
    """Runs on Dask's current scheduler, which recomputes what a lost worker held."""

    def __init__(self, blocks: list[Delayed]) -> None:
        """`blocks` come from one call of `to_delayed`, and so share one graph."""
        self._graph, self._keys = dict(blocks[0].dask), [block.key for block in blocks]

    def reduce(self, summarise: Callable[[list[Any], int], S | None], per_task: int) -> S | None:
        """`summarise` gets a list of `per_task` adjacent blocks, and the number of the first."""
        token, graph = uuid.uuid4().hex, dict(self._graph)
        # The function can carry megabytes of edges: as a node, it goes to each worker once.
        shared = f"gpuscale-op-{token}"
        graph[shared] = DataNode(shared, summarise)

        def add(name: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
            key = (f"gpuscale-{name}-{token}", len(graph))
            graph[key] = Task(key, function, *arguments)
            return TaskRef(key)

        blocks = [TaskRef(key) for key in self._keys]
        level = [
            add("summarise", operator.call, TaskRef(shared), List(*blocks[i : i + per_task]), i)
            for i in range(0, len(blocks), per_task)
        ]
        while len(level) > 1:
            level = [
                add("merge", merged, *level[i : i + FAN_IN]) for i in range(0, len(level), FAN_IN)
            ]
        total: S | None = Delayed(level[0].key, graph).compute()
        return total
