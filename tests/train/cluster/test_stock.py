"""When a pool is out of stock, and how much of a node's launch is billed."""

from pathlib import Path
from types import SimpleNamespace

from millpond_platform.pricing.cluster_file import read_cluster_file
from millpond_train.cluster.stock import Stock
from support.scripted import node

ROOT = Path(__file__).parents[3]
POOL = "l4-1"  # which is expected to boot in 300 seconds


def stock_of(file):
    return Stock(read_cluster_file(ROOT / file), stock_out_seconds=300)


def is_out(stock, now, *, pending=False, failed_at=None, joining=False, nodes=()):
    one = SimpleNamespace(ray_node_type_name=POOL, failed_ts_s=failed_at)
    status = SimpleNamespace(
        pending_nodes=[one] * pending, pending_launches=[], failed_launches=[one] * bool(failed_at)
    )
    return stock.out_of_stock(status, nodes, {POOL} if joining else set(), now) == {POOL}


def test_a_cloud_is_out_of_stock_from_a_failure_until_it_grants_a_machine():
    stock = stock_of("cluster.yaml")
    assert [is_out(stock, now, failed_at=10) for now in (11, 309, 310)] == [True, True, False]
    assert is_out(stock, 401, failed_at=400)
    assert not any(is_out(stock, now, failed_at=400, pending=True) for now in (402, 2000))
    assert stock.launched_at(POOL, 2001) == 402


def test_a_pod_that_finds_no_machine_is_a_stock_out():
    stock = stock_of("deploy/kuberay.yaml")
    assert not is_out(stock, 5, failed_at=4)
    assert [is_out(stock, now, pending=True) for now in (10, 610, 611)] == [False, False, True]
    assert [is_out(stock, now) for now in (700, 910, 911)] == [True, True, False]


def test_a_late_pod_bills_only_a_boot_and_ends_the_stock_out():
    stock = stock_of("deploy/kuberay.yaml")
    is_out(stock, 10, pending=True)
    assert stock.launched_at(POOL, 50) == 10
    assert is_out(stock, 800, pending=True)
    assert not is_out(stock, 801, pending=True, joining=True)
    assert stock.launched_at(POOL, 802) == 502
    nodes = [node(pool=POOL, launched_at=502, arrived_at=802)]
    waits = [is_out(stock, now, pending=True, nodes=nodes) for now in (802, 1402, 1403)]
    assert waits == [False, False, True]  # for a second pod
