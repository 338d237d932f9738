import numpy as np
import pytest

from tokenmill.tasks.dedup import pairs
from tokenmill.tasks.dedup.clusters import firsts_of_clusters
from tokenmill.tasks.io.folder import Folder


def by_merging_sets(rows, links):
    clusters = {row: {row} for row in range(rows)}
    for one, other in links:
        merged = clusters[one] | clusters[other]
        clusters |= dict.fromkeys(merged, merged)
    return [[row, min(cluster)] for row, cluster in clusters.items() if min(cluster) < row]


@pytest.mark.parametrize("block_rows", [1, 7, 64, 1000])
def test_clusters_are_the_connected_components_whatever_the_size_of_a_block(tmp_path, monkeypatch, block_rows):
    monkeypatch.setattr(pairs, "CHUNK_PAIRS", 16)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = int(rng.integers(2, 150))
        links = -np.sort(-rng.integers(0, rows, (rng.integers(0, rows), 2)), axis=1)
        chunks = np.array_split(links[links[:, 0] > links[:, 1]], 3)
        blocks = firsts_of_clusters(Folder(str(tmp_path)), chunks, rows, lambda: None, block_rows)
        assert [pair for _, found in blocks for pair in found.tolist()] == by_merging_sets(rows, links.tolist())
