"""The private names of Ray's autoscaler that Millpond uses. A test fails when one of them moves.

They are apart from `ray_internals`, which imports Ray Train.
"""

import copy
from abc import abstractmethod
from pathlib import Path

from jsonschema import ValidationError
from ray.autoscaler._private.fake_multi_node import node_provider as fake
from ray.autoscaler._private.util import prepare_config, validate_config

from millpond_platform.common.errors import ClusterError
from millpond_platform.pricing.cluster_file import ClusterFile


class LocalNodes(fake.FakeMultiNodeProvider):
    @abstractmethod
    def new_node_id(self) -> str:
        """Returns a unique id. Ray's own are a counter, which a new cluster would repeat."""

    def _next_hex_node_id(self) -> str:
        return self.new_node_id()


def local_head_environment() -> dict[str, str]:
    """Returns the variables for the head of a cluster of `LocalNodes`."""
    return {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": fake.FAKE_HEAD_NODE_TYPE,
    }


def validate_as_ray_does(file: ClusterFile, path: Path) -> None:
    if file.is_kubernetes:  # Kubernetes validated it, and Ray's autoscaler reads it from there
        return
    try:
        validate_config(prepare_config(copy.deepcopy(file.document)))
    except ValidationError as error:
        steps = list(map(str, error.absolute_path))
        where = str(path)
        if steps[:1] == ["available_node_types"] and steps[1:]:
            where, steps = f"{path}, node type {steps[1]}", steps[2:]
        field = f"{'.'.join(steps)}: " if steps else ""
        raise ClusterError(f"{where}: {field}{error.message:.300}. Ray refuses that.") from None
    except Exception as error:  # each provider fails in a way of its own
        raise ClusterError(f"{path}: Ray refuses it ({error!r}). Correct that.") from None
