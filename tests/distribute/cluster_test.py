"""Runs the suites that need a cluster: real workers on loopback, replicas, and both at once."""

import sys

from absl.testing import absltest

from tests import suites
from tests.distribute import mpi

_PROGRAMS = "tests.distribute.programs"
_SHARING = suites.tests_in(
    f"{_PROGRAMS}.collectives", f"{_PROGRAMS}.training", "tests.embeddings.distributed"
)
_GUARDS = suites.tests_in(f"{_PROGRAMS}.guards")
_COUPLING = suites.tests_in(f"{_PROGRAMS}.coupling")


def _named(*methods):
    tests = {test.rpartition(".")[2]: test for test in _SHARING + _COUPLING}
    return [tests[method] for method in methods]


_UNEVEN_SHARES = _named("test_a_clustered_model_needs_no_call")
# In the other tests of coupling, it makes no difference whether a replica has a worker to itself.
_COUPLED_ACROSS_WORKERS = _named(
    "test_whole_batches_are_joined_from_each_workers_own",
    "test_tables_are_rehearsed_without_a_trace",
    "test_a_model_with_our_layers_must_be_prepared",
)
_NEED_WORKERS = _named(
    "test_an_exchange_delivers_arrays_and_returns_answers",
    "test_a_step_exchanges_the_gradients_and_no_index",
)


class _Cluster(suites.Suite):
    first = ("tests.distribute.cluster",)
    replicas = 1  # In each worker.

    @classmethod
    def launcher(cls):
        if cls.count == 1:
            return [sys.executable]
        return [*mpi.weightbook_launch(cls.count), "--timeout=120"]

    @classmethod
    def environment(cls, folder):
        return {"REPLICAS": str(cls.replicas)}


class TwoWorkersTest(_Cluster, tests=_UNEVEN_SHARES, quick=_UNEVEN_SHARES):
    count = 2


class TwoWorkersOfTwoReplicasTest(_Cluster, tests=_SHARING + _GUARDS + _COUPLED_ACROSS_WORKERS):
    count = replicas = 2


class ThreeWorkersTest(_Cluster, tests=_SHARING + _GUARDS + _COUPLING):
    count = 3


class ThreeReplicasTest(
    _Cluster, tests=[t for t in _SHARING + _COUPLING if t not in _NEED_WORKERS]
):
    replicas = 3


if __name__ == "__main__":
    absltest.main()
