"""pytorch-tabnet fits a classifier to NumPy arrays, and scores a validation set after each epoch."""

import numpy as np
from pytorch_tabnet.tab_model import TabNetClassifier

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

np.random.seed(0)
features, labels = np.random.randn(12_000, 54).astype(np.float32), np.random.randint(2, size=12_000)
classifier = TabNetClassifier(device_name="cpu")
stopwatch.time_training()
classifier.fit(
    features[:10_240],
    labels[:10_240],
    eval_set=[(features[10_240:], labels[10_240:])],
    max_epochs=sized(12),
    patience=0,
    virtual_batch_size=1024 if edit("no_ghost_batches") else 128,
    compute_importance=not edit("no_importances"),
)
