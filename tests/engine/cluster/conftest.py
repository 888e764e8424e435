import pytest

from tests.engine.cluster.cluster import Cluster, eventually


@pytest.fixture
def cluster(tmp_path):
    """`cluster(hosts)`. The test fails if any process on them outlives it."""
    made = []

    def cluster(hosts, **options):
        made.append(Cluster(hosts, tmp_path, **options))
        return made[-1]

    yield cluster
    for each in made:
        try:
            if all(process.poll() is not None for process in each.processes):  # else the test has failed already
                eventually(lambda each=each: not each.survivors())
        finally:
            each.close()
