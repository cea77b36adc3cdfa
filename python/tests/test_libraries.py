"""Other people's libraries on the executor."""

import os

import dask
import dask.array
import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import jobspace.joblib  # noqa: F401


def test_a_grid_search_has_the_scores_of_one_process(served):
    def scores():
        search = GridSearchCV(SVC(), {"C": [0.1, 10], "gamma": [0.001, 0.01]}, cv=2)
        return search.fit(*(part[:600] for part in load_digits(return_X_y=True))).cv_results_["mean_test_score"]

    served.taker()
    with joblib.parallel_config(backend="jobspace", memory="1G"):
        spread = scores()
        assert joblib.Parallel()(joblib.delayed(os.getenv)("SPACE_JOB_ID") for _ in range(1))[0] > "1.2"
    assert spread.tolist() == scores().tolist()


def test_dask(local):
    total = dask.array.arange(100_000, chunks=10_000).sum()
    assert dask.compute(total, dask.delayed(os.getenv)("SPACE_CPUS"), scheduler=local) == (4_999_950_000, "1")
