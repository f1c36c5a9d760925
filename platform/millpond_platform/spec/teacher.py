"""The other model that `opd` learns from, as it is pinned in a plan."""

from millpond_platform.common.documents import Document
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.spec.recipe import BaseModelPin


class Teacher(Document):
    base_model: BaseModelPin
    fast_paths: tuple[FastPath, ...]  # that its architecture allows
