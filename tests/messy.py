"""The expected results for the troublesome records of the reference data."""

import pytest

from tests.samples import rows


def assert_messy_results(run, thin_refused=False, control_token=True):
    scores = {row["position"]: row for row in rows(run / "scores.parquet")}
    rejected = [12] * thin_refused + [13, 14, 15, 17, 20] + [25] * control_token
    assert [row["position"] for row in rows(run / "rejected.parquet")] == rejected
    assert sorted([*scores, *rejected]) == list(range(26))
    assert [position for position, row in scores.items() if row["vig"] is None] == [16]
    for position, twin in {3: 0, 4: 0, 6: 5, 9: 8, 11: 10, 18: 0, 19: 0, 22: 0}.items():
        assert scores[position]["token_ids"] == scores[twin]["token_ids"]
        assert scores[position]["gains"] == pytest.approx(scores[twin]["gains"], abs=1e-3)
    return scores
