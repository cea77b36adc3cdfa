#!/usr/bin/env python3
"""A resident service, which fits its model once. It needs scikit-learn, whose copy of Fisher's iris data it uses."""

import json
import sys

from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

iris = load_iris()
model = LogisticRegression().fit(iris.data[:, 2:], iris.target)

for line in sys.stdin:
    call = json.loads(line)
    (chances,) = model.predict_proba([[call["length"], call["width"]]])
    print(json.dumps({"species": iris.target_names[chances.argmax()], "probability": round(chances.max(), 2)}))
