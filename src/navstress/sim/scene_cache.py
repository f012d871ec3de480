"""A cache of loaded scenes."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from weakref import WeakValueDictionary

from navstress.sim.scene_instance import SceneInstance


class SceneCache:
    """Returns scenes by name, and keeps the most recently used ones loaded.

    A search is suspended between its rollouts, and would otherwise reload its scene for each one. The capacity
    therefore grows to 1.25 times the peak number of scenes in use at once, which already had to fit in memory.

    Args:
        load: Loads the scene with a given name.
        capacity: The initial number of scenes to keep loaded.
    """

    def __init__(self, load: Callable[[str], SceneInstance], capacity: int) -> None:
        self._load = load
        self._capacity = capacity
        # Not a `cachetools.LRUCache`, whose capacity is fixed.
        self._recently_used: OrderedDict[SceneInstance, None] = OrderedDict()
        self._live_scenes: WeakValueDictionary[str, SceneInstance] = WeakValueDictionary()

    def __call__(self, name: str) -> SceneInstance:
        """Returns the scene called `name`, loading it unless it is cached or still referenced elsewhere."""
        stage = self._live_scenes.get(name) or self._load(name)
        self._live_scenes[name] = stage
        self.mark_in_use([stage])
        return stage

    def mark_in_use(self, stages: Collection[SceneInstance]) -> None:
        """Marks `stages` as most recently used, and grows the capacity to hold all of them."""
        self._capacity = max(self._capacity, len(stages) * 5 // 4)
        for stage in stages:
            self._recently_used[stage] = None
            self._recently_used.move_to_end(stage)
        while len(self._recently_used) > self._capacity:
            self._recently_used.popitem(last=False)
