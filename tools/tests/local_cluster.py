"""A Ray cluster on loopback that talks to nothing else: a head, and two nodes with a pretend GPU each."""

import os
from collections.abc import Iterator

import pytest

# Ray reads these as it is imported. Without the first it finds its address by routing towards a public host.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import ray
from ray.cluster_utils import Cluster

NODE = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 200_000_000}


class LocalCluster(Cluster):
    def add_worker(self) -> None:
        self.add_node(num_cpus=1, num_gpus=1, **NODE)


def local_cluster() -> Iterator[LocalCluster]:
    with pytest.MonkeyPatch.context() as patch:
        # This process asks the clouds' metadata addresses even with the dashboard and usage statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        cluster = LocalCluster()
        cluster.add_node(num_cpus=2, **NODE)
    try:
        cluster.add_worker()
        cluster.add_worker()
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
