"""Speed is shown here, as ratios between contenders that take turns in one run."""

import os

# Keeps torch.profiler from announcing each start and stop. torch reads these as it is imported.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
